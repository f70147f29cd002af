"""Leases: rows that expire unless the process that wrote them keeps renewing them.

A row's id starts with its owner: in a flow, the run's id. When one of an owner's rows
expires, all are deleted.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from datetime import datetime
from uuid import uuid4

from sqlalchemy import Connection, Table, select
from tenacity import RetryError, Retrying, stop_after_delay, wait_fixed

from blocks.ledger.sql.database import Database, now
from blocks.ledger.sql.schema.resources import slot_uses, tickets
from domain.errors import PaddockError

POLL_SECONDS = 0.25
LOCK = "leases"  # the write lock for the lock and slot tables

_owner: ContextVar[str | None] = ContextVar("lease owner", default=None)


@contextmanager
def owned_by(owner: str) -> Iterator[None]:
    token = _owner.set(owner)
    try:
        yield
    finally:
        _owner.reset(token)


@contextmanager
def lease(
    database: Database,
    table: Table,
    lost: Callable[[], None] = lambda: None,
    healthy: Callable[[], bool] = lambda: True,
) -> Iterator[str]:
    """Yield a row id. That row is renewed during the block while `healthy`, and then deleted."""
    unique = uuid4().hex
    released = threading.Event()
    row = f"{_owner.get() or unique}/{unique}"

    def delete() -> None:
        with database.write(LOCK) as db:
            db.execute(table.delete().filter_by(id=row))

    def renew() -> None:
        while not released.wait(database.lease.total_seconds() / 6):
            with suppress(PaddockError):
                with database.write(LOCK) as db:
                    expires = expiry(database) if healthy() else table.c.expires
                    renewed = db.execute(table.update().filter_by(id=row).values(expires=expires))
                if not (renewed.rowcount or released.is_set()):
                    lost()

    def delete_after_the_outage() -> None:
        """Keep trying: if the row expired instead, its owner would lose all its other leases."""
        with suppress(RetryError):
            Retrying(stop=stop_after_delay(database.lease), wait=wait_fixed(1))(delete)

    threading.Thread(target=renew, daemon=True).start()
    try:
        yield row
    finally:
        released.set()
        try:
            delete()
        except PaddockError:
            threading.Thread(target=delete_after_the_outage, daemon=True).start()


def expiry(database: Database) -> datetime:
    return now() + database.lease


def owner_of(row: str) -> str:
    return row.partition("/")[0]


def revoke(db: Connection, owner: str) -> None:
    for table in (tickets, slot_uses):
        db.execute(table.delete().where(table.c.id.startswith(owner)))


def drop_expired(db: Connection, table: Table) -> None:
    for row in db.scalars(select(table.c.id).where(table.c.expires < now())).all():
        revoke(db, owner_of(row))
