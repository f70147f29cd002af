"""Rows that last only as long as the process that wrote them keeps renewing them.

A row's id starts with its owner, which in a flow is the run. An owner's rows go together.
"""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import datetime, timedelta
from uuid import uuid4

from sqlalchemy import Connection, Table, select

from blocks.ledger.sql.database import Database, now
from blocks.ledger.sql.schema import slot_uses, tickets
from domain.errors import PaddockError

LEASE = timedelta(seconds=30)
POLL_SECONDS = 0.25
LOCK = "leases"  # on the tables of locks and of slots

_owners: list[str] = []


@contextmanager
def owned_by(owner: str) -> Iterator[None]:
    """For all threads of this process."""
    _owners.append(owner)
    try:
        yield
    finally:
        _owners.pop()


@contextmanager
def lease(
    database: Database,
    table: Table,
    lost: Callable[[], None] = lambda: None,
    healthy: Callable[[], bool] = lambda: True,
) -> Iterator[str]:
    """Gives an id. A row with it is renewed during the block while `healthy`, and then deleted."""
    unique, released = uuid4().hex, threading.Event()
    row = f"{_owners[-1] if _owners else unique}/{unique}"

    def delete() -> bool:
        with suppress(PaddockError):
            with database.write(LOCK) as db:
                db.execute(table.delete().filter_by(id=row))
            return True
        return False

    def renew() -> None:
        while not released.wait(LEASE.total_seconds() / 6):
            with suppress(PaddockError):
                with database.write(LOCK) as db:
                    expires = expiry() if healthy() else table.c.expires
                    renewed = db.execute(table.update().filter_by(id=row).values(expires=expires))
                if not (renewed.rowcount or released.is_set()):
                    lost()

    def delete_after_the_outage() -> None:
        """If it expired instead, its owner would lose all its other rows."""
        deadline = expiry()
        while not delete() and now() < deadline:
            time.sleep(1)

    threading.Thread(target=renew, daemon=True).start()
    try:
        yield row
    finally:
        released.set()
        if not delete():
            threading.Thread(target=delete_after_the_outage, daemon=True).start()


def expiry() -> datetime:
    return now() + LEASE


def owner_of(row: str) -> str:
    return row.partition("/")[0]


def revoke(db: Connection, owner: str) -> None:
    for table in (tickets, slot_uses):
        db.execute(table.delete().where(table.c.id.startswith(owner)))


def drop_expired(db: Connection, table: Table) -> None:
    for row in db.scalars(select(table.c.id).where(table.c.expires < now())).all():
        revoke(db, owner_of(row))
