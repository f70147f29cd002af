"""Fair locks across processes, which a killed holder loses after a short while."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager

from sqlalchemy import select

from blocks.ledger import leases
from blocks.ledger.database import Database, now
from blocks.ledger.schema import tickets
from domain.errors import Cancelled

_HEARTBEAT = "heartbeat of "


def give_up(ahead: str) -> None:
    raise Cancelled(f"It would have to wait for {ahead}.")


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

    def hold_if_free(self, lock: str, purpose: str) -> AbstractContextManager[None]:
        """Raises `Cancelled` instead of waiting."""
        return self.hold(lock, purpose, give_up)

    @contextmanager
    def heartbeat(self, run_id: str, lost: Callable[[], None]) -> Iterator[None]:
        """The run owns all leases that this process takes. `lost` is called if they are revoked."""
        self.revoke(run_id)  # An evicted run starts again under the same id.
        entered = threading.Event()
        with (
            leases.owned_by(run_id),
            leases.lease(
                self._database, tickets, lambda: lost() if entered.is_set() else None
            ) as row,
        ):
            self._try({"id": row, "lock": f"{_HEARTBEAT}{run_id}", "purpose": "", "priority": 0})
            entered.set()
            yield

    def beating(self) -> set[str]:
        """The ids of the runs that live."""
        with self._database.write() as db:
            leases.drop_expired(db, tickets)
            rows = db.scalars(select(tickets.c.id).where(tickets.c.lock.startswith(_HEARTBEAT)))
            return set(map(leases.owner_of, rows))

    def revoke(self, run_id: str) -> None:
        """Free at once the locks and slots of a run that is known to be dead."""
        with self._database.write() as db:
            leases.revoke(db, run_id)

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
