"""Connections, transactions and migrations, on SQLite or PostgreSQL."""

import sqlite3
import threading
import time
import zlib
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from datetime import UTC, datetime, timedelta
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

from filelock import FileLock
from sqlalchemy import Connection, Engine, create_engine, event, exc, func, make_url, select

from blocks.host.extras import requires_cluster_extra
from domain.errors import InvalidInput, Outage, PaddockError, StorageError, Unwritable, first_line

LEASE_SECONDS = 30
WAIT_SECONDS = 60
FAILURE_SECONDS = 30  # how long a failed write is reported, unless a later one succeeds
SUBMISSIONS = "submissions"  # the lock on statuses, claims and runs, which change together

_MIGRATIONS = Path(__file__).parents[1] / "migrations"
_LOCK_SPACE = 0x70616464  # Separates Paddock's advisory locks from other programs'.
_BUSY = "Another process holds its write lock. Try again, and stop that process if it has hung."
_SQLITE_UNWRITABLE = (
    sqlite3.SQLITE_FULL,
    sqlite3.SQLITE_READONLY,
    sqlite3.SQLITE_IOERR,
    sqlite3.SQLITE_CANTOPEN,
)
_POSTGRESQL_UNWRITABLE = ("53100", "25006", "42501")  # disk full, read-only, no privilege
_POSTGRESQL_LOCK_TIMEOUT = "55P03"
_MISCONFIGURED = ("authentication failed", "does not exist", "pg_hba.conf", "no password")


class DatabaseStatus(NamedTuple):
    server: str
    skew: float  # how many seconds the server's clock is ahead of ours
    version: str | None
    expected_version: str | None


class Database:
    def __init__(self, url: str) -> None:
        self._is_sqlite = url.startswith("sqlite")
        self._engine = _sqlite(url) if self._is_sqlite else _postgresql(url)
        self._thread_locks: WeakValueDictionary[str, threading.Lock] = WeakValueDictionary()
        self._registry_lock = threading.Lock()
        self._failure: tuple[float, PaddockError] | None = None
        self.wait_seconds: float = WAIT_SECONDS
        self.lease = timedelta(seconds=LEASE_SECONDS)

    @contextmanager
    def read(self) -> Iterator[Connection]:
        """A read transaction, in which all statements see the same snapshot."""
        postgresql = "SET TRANSACTION ISOLATION LEVEL REPEATABLE READ READ ONLY"
        with self._transaction("BEGIN" if self._is_sqlite else postgresql) as connection:
            yield connection

    @contextmanager
    def write(self, *locks: str) -> Iterator[Connection]:
        """Transactions that name the same lock run one at a time. On SQLite, all do.

        Name a lock whenever a write depends on what the transaction has read.
        """
        try:
            with (
                self._hold_thread_locks(["all"] if self._is_sqlite else locks) as seconds,
                self._transaction(*self._begin_write(locks, seconds)) as db,
            ):
                yield db
        except Outage as error:
            self._failure = time.monotonic(), error
            raise
        self._failure = None

    @contextmanager
    def write_in_background(self, *locks: str) -> Iterator[Connection]:
        """One batch of a bulk write. SQLite does not queue writers, so pause to let others in."""
        with self.write(*locks) as db:
            began = time.monotonic()
            yield db
        if self._is_sqlite:
            time.sleep(time.monotonic() - began)

    def raise_recent_failure(self) -> None:
        """A nearly full disk accepts small writes, so a test write alone is not enough."""
        failure = self._failure  # Another thread may reset it.
        if failure is None:
            return
        failed_at, error = failure
        if time.monotonic() - failed_at < FAILURE_SECONDS:
            raise Outage(error.cause, error.remedy)

    def migrate(self) -> None:
        from alembic import command, config, util  # Slow to import, and only needed at startup.

        settings = config.Config()
        settings.set_main_option("script_location", str(_MIGRATIONS).replace("%", "%%"))
        with self.write("migrations") as connection:
            settings.attributes["connection"] = connection
            try:
                command.upgrade(settings, "head")
            except util.CommandError:
                raise StorageError(
                    "The ledger was written by a newer Paddock.", "Upgrade Paddock."
                ) from None

    def status(self) -> DatabaseStatus:
        from alembic.migration import MigrationContext
        from alembic.script import ScriptDirectory

        with self.read() as db:
            is_postgresql = db.dialect.name == "postgresql"
            if is_postgresql:
                clock = db.execute(select(func.clock_timestamp())).scalar_one()
            else:
                clock = now()
            number = ".".join(map(str, db.dialect.server_version_info or ()))
            return DatabaseStatus(
                server=f"{'PostgreSQL' if is_postgresql else 'SQLite'} {number}",
                skew=(clock - now()).total_seconds(),
                version=MigrationContext.configure(db).get_current_revision(),
                expected_version=ScriptDirectory(_MIGRATIONS).get_current_head(),
            )

    @contextmanager
    def _hold_thread_locks(self, names: Iterable[str]) -> Iterator[float]:
        """Queue this process's threads before they take a connection. Yields the seconds left.

        Otherwise SQLite's sleep-and-retry starves some, and on PostgreSQL waiters fill the pool.
        """
        deadline = time.monotonic() + self.wait_seconds
        with self._registry_lock:
            locks = [
                self._thread_locks.setdefault(name, threading.Lock()) for name in sorted(set(names))
            ]
        with ExitStack() as held:
            for lock in locks:
                if not lock.acquire(timeout=max(0, deadline - time.monotonic())):
                    raise Outage("The ledger cannot be used: it is locked.", _BUSY)
                held.callback(lock.release)
            yield max(1, deadline - time.monotonic())

    def _begin_write(self, locks: Iterable[str], seconds: float) -> list[str]:
        """Takes locks in sorted order to avoid deadlock. PostgreSQL disconnects a hung writer."""
        milliseconds = int(1000 * seconds)
        if self._is_sqlite:
            return [f"PRAGMA busy_timeout={milliseconds}", "BEGIN IMMEDIATE"]
        numbers = sorted({zlib.crc32(name.encode()) for name in locks})
        statements = [
            "SET TRANSACTION ISOLATION LEVEL READ COMMITTED",
            f"SET LOCAL lock_timeout = {milliseconds}",
            f"SET LOCAL idle_in_transaction_session_timeout = '{WAIT_SECONDS}s'",
            *(f"SELECT pg_advisory_xact_lock({_LOCK_SPACE << 32 | each})" for each in numbers),
        ]
        return ["; ".join(statements)]

    @contextmanager
    def _transaction(self, *setup: str) -> Iterator[Connection]:
        try:
            with self._engine.begin() as connection:
                for statement in setup:
                    connection.exec_driver_sql(statement)
                yield connection
        except exc.DBAPIError as error:
            translate = _sqlite_error if self._is_sqlite else _postgresql_error
            raise translate(error, first_line(error.orig or error).rstrip(".")) from error
        except exc.TimeoutError:
            raise Outage("All of the ledger's connections are busy.", "Try again.") from None


def _sqlite_error(error: exc.DBAPIError, detail: str) -> PaddockError:
    code = getattr(error.orig, "sqlite_errorcode", 0) & 0xFF  # the primary result code
    if code in _SQLITE_UNWRITABLE:
        return Unwritable(
            f"The ledger cannot be written: {detail}.",
            "Check that its disk has room, and that its folder and files are writable.",
        )
    cause = f"The ledger cannot be used: {detail}."
    return Outage(cause, _BUSY) if "locked" in detail else StorageError(cause)


def _postgresql_error(error: exc.DBAPIError, detail: str) -> PaddockError:
    cause = f"The ledger cannot be used: {detail}."
    code = getattr(error.orig, "sqlstate", None)
    if code in _POSTGRESQL_UNWRITABLE:
        return Unwritable(
            f"The ledger cannot be written: {detail}.",
            "Check the disk, and that database_url names the primary and a user who may write.",
        )
    if code == _POSTGRESQL_LOCK_TIMEOUT:
        return Outage(cause, _BUSY)
    if isinstance(error, exc.DataError):  # Such as an id with a NUL character.
        return InvalidInput(f"The ledger cannot store that value: {detail}.")
    if not (error.connection_invalidated or isinstance(error, exc.OperationalError)):
        return StorageError(cause)
    kind = StorageError if any(words in detail for words in _MISCONFIGURED) else Outage
    return kind(cause, "Check the setting database_url, and that the server is running.")


@cache
def connect(url: str) -> Database:
    return Database(url)


def now() -> datetime:
    return datetime.now(UTC)


def _sqlite(url: str) -> Engine:
    def configure(connection: Any, _: Any) -> None:
        connection.isolation_level = None  # We issue BEGIN ourselves.
        with FileLock(f"{engine.url.database}.lock"):
            connection.execute("PRAGMA journal_mode=WAL")  # This pragma ignores the busy timeout.
        connection.execute("PRAGMA foreign_keys=ON")
        connection.execute("PRAGMA secure_delete=ON")

    options = {"timeout": WAIT_SECONDS}
    engine = create_engine(url, connect_args=options, max_overflow=-1, hide_parameters=True)
    event.listen(engine, "connect", configure)
    return engine


@requires_cluster_extra()
def _postgresql(url: str) -> Engine:
    return create_engine(
        make_url(url).set(drivername="postgresql+psycopg"),
        connect_args={"connect_timeout": 10, "prepare_threshold": None},  # as PgBouncer needs
        pool_size=2,  # Every flow run is a process with a pool of its own.
        max_overflow=8,
        pool_pre_ping=True,
        hide_parameters=True,
    )
