"""Drops the work of a request whose caller has left."""

from collections.abc import Awaitable
from typing import NoReturn, TypeVar

from fastapi import Request

from blocks.concurrency import first
from domain.errors import Cancelled

T = TypeVar("T")


async def while_connected(request: Request, work: Awaitable[T]) -> T:
    """Call it once the body has been read."""

    async def disconnect() -> NoReturn:
        while (await request.receive())["type"] != "http.disconnect":
            pass
        raise Cancelled("The caller left.")

    return await first(work, disconnect())
