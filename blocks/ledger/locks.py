"""Fair locks across processes, which a killed holder loses after a short while."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from sqlalchemy import select

from blocks.ledger import leases
from blocks.ledger.database import Database, now
from blocks.ledger.schema import tickets


class Locks:
    def __init__(self, database: Database) -> None:
        self._database = database

    @contextmanager
    def hold(
        self,
        lock: str,
        purpose: str,
        waiting: Callable[[str], None] = lambda _: None,
        priority: int = 0,
    ) -> Iterator[None]:
        """Wait for the lock, by highest priority and then by arrival.

        Meanwhile `waiting` is told the purpose of whoever is ahead, and may raise to give up.
        """
        with leases.lease(self._database, tickets) as row:
            ticket = {"id": row, "lock": lock, "purpose": purpose, "priority": priority}
            while (ahead := self._try(ticket)) is not None:
                waiting(ahead)
                time.sleep(leases.POLL_SECONDS)
            yield

    def clear(self) -> None:
        """For a start, when nothing runs."""
        with self._database.write() as db:
            db.execute(tickets.delete())

    def _try(self, ticket: dict[str, object]) -> str | None:
        order = (tickets.c.granted.desc(), tickets.c.priority.desc(), tickets.c.taken)
        queue = select(tickets).filter_by(lock=ticket["lock"]).order_by(*order)
        with self._database.write() as db:
            leases.drop_expired(db, tickets)
            waiters = db.execute(queue).all()
            if all(waiter.id != ticket["id"] for waiter in waiters):
                times = {"taken": now(), "expires": leases.expiry()}
                db.execute(tickets.insert().values(**ticket, **times, granted=False))
                waiters = db.execute(queue).all()
            if waiters[0].id != ticket["id"]:
                return str(waiters[0].purpose)
            db.execute(tickets.update().filter_by(id=ticket["id"]).values(granted=True))
            return None
