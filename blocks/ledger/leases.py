"""Rows that last only as long as the process that wrote them keeps renewing them."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import datetime, timedelta
from uuid import uuid4

from sqlalchemy import Connection, Table

from blocks.ledger.database import Database, now
from domain.errors import PaddockError

LEASE = timedelta(seconds=30)
POLL_SECONDS = 0.25


@contextmanager
def lease(database: Database, table: Table) -> Iterator[str]:
    """Gives an id. A row with it is renewed during the block, and deleted after it."""
    row, released = uuid4().hex, threading.Event()

    def renew() -> None:
        while not released.wait(LEASE.total_seconds() / 6):
            with suppress(PaddockError), database.write() as db:
                db.execute(table.update().filter_by(id=row).values(expires=expiry()))

    threading.Thread(target=renew, daemon=True).start()
    try:
        yield row
    finally:
        released.set()
        with database.write() as db:
            db.execute(table.delete().filter_by(id=row))


def expiry() -> datetime:
    return now() + LEASE


def drop_expired(db: Connection, table: Table) -> None:
    db.execute(table.delete().where(table.c.expires < now()))
