"""Fair locks across processes, which a killed holder loses after a short while."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from uuid import uuid4

from sqlalchemy import select

from blocks.ledger.database import Database, now
from blocks.ledger.schema import tickets
from domain.errors import PaddockError

LEASE = timedelta(seconds=30)
POLL_SECONDS = 0.25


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
        ticket = {"id": uuid4().hex, "lock": lock, "purpose": purpose, "priority": priority}
        released = threading.Event()
        threading.Thread(target=self._renew, args=(ticket["id"], released), daemon=True).start()
        try:
            while (ahead := self._try(ticket)) is not None:
                waiting(ahead)
                time.sleep(POLL_SECONDS)
            yield
        finally:
            released.set()
            with self._database.write() as db:
                db.execute(tickets.delete().filter_by(id=ticket["id"]))

    def clear(self) -> None:
        """For a start, when nothing runs."""
        with self._database.write() as db:
            db.execute(tickets.delete())

    def _try(self, ticket: dict[str, object]) -> str | None:
        order = (tickets.c.granted.desc(), tickets.c.priority.desc(), tickets.c.taken)
        queue = select(tickets).filter_by(lock=ticket["lock"]).order_by(*order)
        with self._database.write() as db:
            db.execute(tickets.delete().where(tickets.c.expires < now()))
            waiters = db.execute(queue).all()
            if all(waiter.id != ticket["id"] for waiter in waiters):
                times = {"taken": now(), "expires": now() + LEASE}
                db.execute(tickets.insert().values(**ticket, **times, granted=False))
                waiters = db.execute(queue).all()
            if waiters[0].id != ticket["id"]:
                return str(waiters[0].purpose)
            db.execute(tickets.update().filter_by(id=ticket["id"]).values(granted=True))
            return None

    def _renew(self, ticket_id: object, released: threading.Event) -> None:
        while not released.wait(LEASE.total_seconds() / 6):
            with suppress(PaddockError), self._database.write() as db:
                db.execute(tickets.update().filter_by(id=ticket_id).values(expires=now() + LEASE))
