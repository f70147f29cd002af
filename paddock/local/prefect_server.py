"""Prefect's server and UI, on a socket that the launcher has bound."""

import asyncio
import gc
import socket
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from datetime import timedelta
from functools import partial
from typing import Any

import uvicorn

LOCK_SECONDS = 60  # as long as Prefect lets SQLite wait


def lock_at_begin() -> None:
    """Make every transaction take SQLite's write lock first, and so wait for other writers.

    Most of Prefect's read and then write. If another commits in between, SQLite fails them at
    once with "database is locked", whatever the timeout, and the server answers 503.
    """
    from prefect.server.database.configurations import AioSqliteConfiguration

    begin = AioSqliteConfiguration.begin_transaction
    queue = asyncio.Lock()  # SQLite's own waiters sleep and retry, which starves some.

    @asynccontextmanager
    async def immediately(
        self: Any, session: Any, with_for_update: bool = False
    ) -> AsyncIterator[Any]:
        async with asyncio.timeout(LOCK_SECONDS):
            await queue.acquire()
        try:
            async with begin(self, session, with_for_update=True) as transaction:
                yield transaction
        finally:
            queue.release()

    AioSqliteConfiguration.begin_transaction = immediately  # type: ignore[method-assign]


def slow_down_timers() -> None:
    """The worker that runs the server's own services checks its timers four times a second."""
    from docket import Worker
    from prefect.server.api import background_workers

    every = timedelta(seconds=2)
    worker = partial(Worker, minimum_check_interval=every, scheduling_resolution=every)
    background_workers.Worker = worker  # type: ignore[attr-defined,assignment]


def main() -> None:
    gc.disable()  # Nearly all that the imports make lasts, and no collection need ever walk it.
    from prefect.server.api.server import create_app

    lock_at_begin()
    slow_down_timers()
    config = uvicorn.Config(create_app(final=True), log_level="warning", timeout_keep_alive=30)
    gc.freeze()
    gc.enable()
    uvicorn.Server(config).run([socket.socket(fileno=int(sys.argv[1]))])


if __name__ == "__main__":
    main()
