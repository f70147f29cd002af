"""A file that is sent as the body of a request."""

from typing import Annotated, NamedTuple

from fastapi import Depends, Query, Request

# Marks a route that is bound by `max_upload_mb`, and takes no byte without a key.
LARGE_BODY: dict[str, object] = {"x-body-limit": "max_upload_mb"}
FILE_BODY = LARGE_BODY | {
    "requestBody": {
        "content": {"application/octet-stream": {"schema": {"type": "string", "format": "binary"}}}
    }
}


class _File(NamedTuple):
    content: bytes
    name: str


async def _upload(
    request: Request,
    name: Annotated[str, Query(description="What errors call the file.")] = "The file",
) -> _File:
    return _File(await request.body(), name)


Upload = Annotated[_File, Depends(_upload)]
