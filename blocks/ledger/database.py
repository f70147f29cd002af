"""Connections, transactions and migrations, on SQLite or PostgreSQL."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from filelock import FileLock
from sqlalchemy import Connection, Engine, create_engine, event, exc, func, make_url, select

from blocks.extras import needing_cluster_extra
from domain.errors import InvalidInput, Outage, PaddockError, StorageError, first_line

WAIT_SECONDS = 60
_MIGRATIONS = Path(__file__).with_name("migrations")
_WRITERS = 0x70616464  # the advisory lock at which PostgreSQL's writers take turns

# How a reader and a writer begin. A writer that hangs is ended, or it would stop all others.
_BEGIN = {
    "sqlite": ("BEGIN", "BEGIN IMMEDIATE"),
    "postgresql": (
        "SET TRANSACTION ISOLATION LEVEL REPEATABLE READ READ ONLY",
        "SET TRANSACTION ISOLATION LEVEL READ COMMITTED; "
        f"SET LOCAL lock_timeout = '{WAIT_SECONDS}s'; "
        f"SET LOCAL idle_in_transaction_session_timeout = '{WAIT_SECONDS}s'; "
        f"SELECT pg_advisory_xact_lock({_WRITERS})",
    ),
}
_MISCONFIGURED = ("authentication failed", "does not exist", "pg_hba.conf", "no password")


class Condition(NamedTuple):
    server: str
    skew: float  # seconds by which its clock is ahead of ours
    version: str | None
    wanted: str | None


class Database:
    def __init__(self, url: str) -> None:
        self._engine = _sqlite(url) if url.startswith("sqlite") else _postgresql(url)
        self._begin_read, self._begin_write = _BEGIN[self._engine.name]
        # SQLite's own waiters sleep and retry, which starves some of a crowd of threads.
        # On PostgreSQL they would each hold a connection.
        self._writing = threading.Lock()

    @contextmanager
    def read(self) -> Iterator[Connection]:
        """All its statements see one state."""
        with self._transaction(self._begin_read) as connection:
            yield connection

    @contextmanager
    def write(self) -> Iterator[Connection]:
        """Writers take turns from their first statement on, so what one has read stays true."""
        with self._writing, self._transaction(self._begin_write) as connection:
            yield connection

    def migrate(self) -> None:
        from alembic import command, config, util  # Slow to import, and needed once a start.

        settings = config.Config()
        settings.set_main_option("script_location", str(_MIGRATIONS).replace("%", "%%"))
        with self.write() as connection:
            settings.attributes["connection"] = connection
            try:
                command.upgrade(settings, "head")
            except util.CommandError:
                raise StorageError(
                    "The ledger was written by a newer Paddock.", "Upgrade Paddock."
                ) from None

    def condition(self) -> Condition:
        from alembic.migration import MigrationContext
        from alembic.script import ScriptDirectory

        with self.read() as db:
            remote = db.dialect.name == "postgresql"
            clock = db.execute(select(func.clock_timestamp())).scalar_one() if remote else now()
            number = ".".join(map(str, db.dialect.server_version_info or ()))
            return Condition(
                server=f"{'PostgreSQL' if remote else 'SQLite'} {number}",
                skew=(clock - now()).total_seconds(),
                version=MigrationContext.configure(db).get_current_revision(),
                wanted=ScriptDirectory(_MIGRATIONS).get_current_head(),
            )

    @contextmanager
    def _transaction(self, begin: str) -> Iterator[Connection]:
        try:
            with self._engine.begin() as connection:
                connection.exec_driver_sql(begin)
                yield connection
        except exc.DBAPIError as error:
            raise self._explain(error) from error
        except exc.TimeoutError:
            raise Outage("All of the ledger's connections are busy.") from None

    def _explain(self, error: exc.DBAPIError) -> PaddockError:
        said = first_line(error.orig or error).rstrip(".")
        cause = f"The ledger cannot be used: {said}."
        if self._engine.name == "sqlite":
            return Outage(cause) if "locked" in said else StorageError(cause)
        if isinstance(error, exc.DataError):  # Such as an id with a NUL character.
            return InvalidInput(f"The ledger cannot hold that: {said}.")
        if not (error.connection_invalidated or isinstance(error, exc.OperationalError)):
            return StorageError(cause)
        kind = StorageError if any(words in said for words in _MISCONFIGURED) else Outage
        return kind(cause, "Check the setting database_url, and that the server runs.")


@cache
def connect(url: str) -> Database:
    return Database(url)


def now() -> datetime:
    return datetime.now(UTC)


def _sqlite(url: str) -> Engine:
    def configure(connection: Any, _: Any) -> None:
        connection.isolation_level = None  # We say BEGIN ourselves.
        with FileLock(f"{engine.url.database}.lock"):
            connection.execute("PRAGMA journal_mode=WAL")  # Unlike all else, it never waits.
        connection.execute("PRAGMA foreign_keys=ON")
        connection.execute("PRAGMA secure_delete=ON")

    options = {"timeout": WAIT_SECONDS}
    engine = create_engine(url, connect_args=options, max_overflow=-1, hide_parameters=True)
    event.listen(engine, "connect", configure)
    return engine


@needing_cluster_extra()
def _postgresql(url: str) -> Engine:
    return create_engine(
        make_url(url).set(drivername="postgresql+psycopg"),
        connect_args={"connect_timeout": 10, "prepare_threshold": None},  # as PgBouncer needs
        pool_size=2,  # Every flow run is a process with a pool of its own.
        max_overflow=8,
        pool_pre_ping=True,
        hide_parameters=True,
    )
