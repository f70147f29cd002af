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

LOCK_TIMEOUT_SECONDS = 60  # the same as Prefect's SQLite busy timeout


def lock_at_begin() -> None:
    """Make every transaction take SQLite's write lock up front, so it waits for other writers.

    Most of Prefect's transactions read and then write. If another one commits in between, SQLite
    fails them at once with "database is locked", whatever the timeout, and the server returns 503.
    """
    from prefect.server.database.configurations import AioSqliteConfiguration

    begin = AioSqliteConfiguration.begin_transaction
    lock = asyncio.Lock()  # SQLite's own waiters sleep and retry, which starves some.

    @asynccontextmanager
    async def begin_immediate(
        self: Any, session: Any, with_for_update: bool = False
    ) -> AsyncIterator[Any]:
        async with asyncio.timeout(LOCK_TIMEOUT_SECONDS):
            await lock.acquire()
        try:
            async with begin(self, session, with_for_update=True) as transaction:
                yield transaction
        finally:
            lock.release()

    AioSqliteConfiguration.begin_transaction = begin_immediate  # type: ignore[method-assign]


def slow_down_timers() -> None:
    """Save idle CPU: by default, Prefect's background worker checks timers four times a second."""
    from docket import Worker
    from prefect.server.api import background_workers

    interval = timedelta(seconds=2)
    worker = partial(Worker, minimum_check_interval=interval, scheduling_resolution=interval)
    background_workers.Worker = worker  # type: ignore[attr-defined,assignment]


def main() -> None:
    gc.disable()  # Imports create mostly long-lived objects, which the collector need not scan.
    from prefect.server.api.server import create_app

    lock_at_begin()
    slow_down_timers()
    config = uvicorn.Config(create_app(final=True), log_level="warning", timeout_keep_alive=30)
    gc.freeze()
    gc.enable()
    uvicorn.Server(config).run([socket.socket(fileno=int(sys.argv[1]))])


if __name__ == "__main__":
    main()
