"""Cancels a request's work when its client disconnects."""

from collections.abc import Awaitable
from typing import NoReturn, TypeVar

from fastapi import Request

from blocks.concurrency import first
from domain.errors import Cancelled

T = TypeVar("T")


async def while_connected(request: Request, work: Awaitable[T]) -> T:
    """Await `work`, and cancel it on disconnect. The request body must already have been read."""

    async def disconnect() -> NoReturn:
        while (await request.receive())["type"] != "http.disconnect":
            pass
        raise Cancelled("The client disconnected.")

    return await first(work, disconnect())
