"""Run coroutines concurrently, cancelling them on exit. Errors are raised ungrouped."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Iterable
from contextlib import asynccontextmanager
from typing import NoReturn, TypeVar

T = TypeVar("T")


async def gather(work: Iterable[Awaitable[T]]) -> list[T]:
    """The first error cancels the rest."""
    async with _running(work) as tasks:
        return await asyncio.gather(*tasks)


async def first(work: Awaitable[T], guard: Awaitable[NoReturn]) -> T:
    """Return the result of `work`, unless `guard` raises first."""
    async with _running([work, guard]) as tasks:
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        return next(task for task in tasks if task.done()).result()


@asynccontextmanager
async def _running(work: Iterable[Awaitable[T]]) -> AsyncIterator[list[asyncio.Future[T]]]:
    tasks: list[asyncio.Future[T]] = [asyncio.ensure_future(each) for each in work]
    try:
        yield tasks
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
