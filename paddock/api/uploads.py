"""Files that are uploaded as the raw request body."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from functools import partial
from multiprocessing import get_context
from typing import Annotated, NamedTuple, TypeVar

from fastapi import Depends, Query, Request
from fastapi.concurrency import run_in_threadpool

from blocks.settings import Settings
from domain.errors import PaddockError
from services.context import Context

T = TypeVar("T")

MAX_IN_THREAD_BYTES = 1_000_000  # Up to this size, parsing is faster than starting a process.

# As a route's `openapi_extra`: limit its body by `max_upload_mb`, and check the key before reading.
LARGE_BODY: dict[str, object] = {"x-body-limit": "max_upload_mb"}
# For a console form with a file. It needs no key, and gets the limit of a non-admin.
FORM_WITH_FILE: dict[str, object] = {"x-body-limit": "form"}
FILE_BODY = LARGE_BODY | {
    "requestBody": {
        "content": {"application/octet-stream": {"schema": {"type": "string", "format": "binary"}}}
    }
}


class Upload(NamedTuple):
    content: bytes
    name: str


async def _upload(
    request: Request,
    name: Annotated[
        str, Query(description="The file's name, for errors. A YAML file needs its extension.")
    ] = "The file",
) -> Upload:
    return Upload(await request.body(), name)


UploadDep = Annotated[Upload, Depends(_upload)]


def max_body_bytes(request: Request) -> int:
    return int(request.state.body_limit.megabytes * 1e6)


async def process_upload(
    context: Context, work: Callable[..., T], file: Upload, *args: object
) -> T:
    """Call `work(context, content, name, *args)`.

    A large file is handled in a subprocess: in a thread, parsing would hold the GIL for minutes.
    """
    if len(file.content) <= MAX_IN_THREAD_BYTES:
        return await run_in_threadpool(work, context, *file, *args)
    pool = ProcessPoolExecutor(1, get_context("spawn"))
    try:
        call = partial(_call_in_subprocess, context.settings, work, *file, *args)
        future = await run_in_threadpool(pool.submit, call)
        return await asyncio.wrap_future(future)
    except BrokenProcessPool:
        raise PaddockError(
            f"The process that read {file.name} was killed, most likely for lack of memory.",
            "Try again, or split it into smaller files.",
        ) from None
    finally:
        pool.shutdown(wait=False)


def _call_in_subprocess(settings: Settings, work: Callable[..., T], *args: object) -> T:
    return work(Context.configured(settings), *args)
