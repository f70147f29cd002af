"""A file that is sent as the body of a request."""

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

SMALL_BYTES = 1_000_000  # Parsing so much takes less time than starting a process.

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


async def process(context: Context, work: Callable[..., T], file: _File, *more: object) -> T:
    """Calls `work(context, content, name, *more)`.

    A large file gets a process of its own: in a thread, parsing would hold the GIL for minutes.
    """
    if len(file.content) <= SMALL_BYTES:
        return await run_in_threadpool(work, context, *file, *more)
    pool = ProcessPoolExecutor(1, get_context("spawn"))
    try:
        call = partial(_call, context.settings, work, *file, *more)
        started = await run_in_threadpool(pool.submit, call)
        return await asyncio.wrap_future(started)
    except BrokenProcessPool:
        raise PaddockError(
            f"The process that read {file.name} was killed, most likely for lack of memory.",
            "Send it again, or in smaller parts.",
        ) from None
    finally:
        pool.shutdown(wait=False)


def _call(settings: Settings, work: Callable[..., T], *arguments: object) -> T:
    return work(Context.configured(settings), *arguments)
