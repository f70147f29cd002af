"""Connections, transactions and migrations."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from functools import cache
from pathlib import Path
from typing import Any

from sqlalchemy import Connection, create_engine, event
from sqlalchemy.exc import DatabaseError

from domain.errors import StorageError, Unavailable


class Database:
    def __init__(self, url: str) -> None:
        self._engine = create_engine(
            url, connect_args={"timeout": 60}, max_overflow=-1, hide_parameters=True
        )
        event.listen(self._engine, "connect", _configure_sqlite)
        # SQLite's own waiters sleep and retry, which starves some of a crowd of threads.
        self._writing = threading.Lock()

    @contextmanager
    def read(self) -> Iterator[Connection]:
        with self._transaction("BEGIN") as connection:
            yield connection

    @contextmanager
    def write(self) -> Iterator[Connection]:
        """Writers take turns from their first statement on, so what one has read stays true."""
        with self._writing, self._transaction("BEGIN IMMEDIATE") as connection:
            yield connection

    def migrate(self) -> None:
        from alembic import command, config, util  # Slow to import, and needed once a start.

        settings = config.Config()
        location = str(Path(__file__).with_name("migrations"))
        settings.set_main_option("script_location", location.replace("%", "%%"))
        with self.write() as connection:
            settings.attributes["connection"] = connection
            try:
                command.upgrade(settings, "head")
            except util.CommandError:
                raise StorageError(
                    "The ledger was written by a newer Paddock.", "Upgrade Paddock."
                ) from None

    @contextmanager
    def _transaction(self, begin: str) -> Iterator[Connection]:
        try:
            with self._engine.begin() as connection:
                connection.exec_driver_sql(begin)
                yield connection
        except DatabaseError as error:
            kind = Unavailable if "locked" in str(error.orig) else StorageError
            raise kind(f"The ledger cannot be used: {error.orig}.") from error


@cache
def connect(url: str) -> Database:
    return Database(url)


def now() -> datetime:
    return datetime.now(UTC)


def _configure_sqlite(connection: Any, _: Any) -> None:
    connection.isolation_level = None  # We say BEGIN ourselves.
    connection.execute("PRAGMA journal_mode=WAL")
    connection.execute("PRAGMA foreign_keys=ON")
    connection.execute("PRAGMA secure_delete=ON")
