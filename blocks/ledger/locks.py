"""Fair locks across processes, and runs' heartbeats. Both are leases, which expire."""

import math
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from datetime import datetime, timedelta
from uuid import uuid4

from sqlalchemy import Connection, select

from blocks import progress
from blocks.ledger import leases
from blocks.ledger.sql.database import Database, now
from blocks.ledger.sql.schema.resources import tickets
from domain.errors import Cancelled, PaddockError

REPORTING_GRACE = timedelta(minutes=10)  # for an ended run to report its state to Prefect
_HEARTBEAT = "heartbeat of "
_ENDED = "end of "


def give_up(ahead: str) -> None:
    """A `waiting` callback for a caller that must not wait."""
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
        max_holders: int = 1,
    ) -> Iterator[None]:
        """Wait for the lock, by highest priority and then by arrival.

        Meanwhile `waiting` is called with the holder's purpose, and may raise to give up.
        """
        with leases.lease(self._database, tickets) as row:
            ticket = {"id": row, "lock": lock, "purpose": purpose, "priority": priority}
            while (ahead := self._try_acquire(ticket, max_holders)) is not None:
                waiting(ahead)
                progress.mark()
                time.sleep(leases.POLL_SECONDS)
            yield

    def hold_if_free(self, lock: str, purpose: str) -> AbstractContextManager[None]:
        """Raises `Cancelled` instead of waiting."""
        return self.hold(lock, purpose, give_up)

    def held(self) -> set[str]:
        with self._database.read() as db:
            return set(db.scalars(select(tickets.c.lock).where(tickets.c.expires >= now())))

    @contextmanager
    def heartbeat(
        self, run_id: str, lost: Callable[[], None], stall_timeout: float = math.inf
    ) -> Iterator[None]:
        """The run owns all leases taken in the block. `lost` is called if they are revoked.

        The heartbeat stops after `stall_timeout` seconds without progress.
        """
        self.revoke(run_id)  # A run whose pod was evicted restarts under the same id.
        progress.mark()
        entered = threading.Event()
        with (
            leases.owned_by(run_id),
            leases.lease(
                self._database,
                tickets,
                lost=lambda: lost() if entered.is_set() else None,
                healthy=lambda: progress.seconds_since() < stall_timeout,
            ) as row,
        ):
            self._try_acquire(
                {"id": row, "lock": f"{_HEARTBEAT}{run_id}", "purpose": "", "priority": 0}
            )
            entered.set()
            try:
                yield
            finally:
                with suppress(PaddockError), self._database.write(leases.LOCK) as db:
                    _insert_marker(db, f"{_ENDED}{run_id}", now() + REPORTING_GRACE)

    def live_runs(self) -> set[str]:
        """The ids of the runs with a heartbeat."""
        return _with_prefix(self.held(), _HEARTBEAT)

    def recently_ended(self) -> set[str]:
        """Runs that recently ended on their own. Each is added before its heartbeat stops."""
        return _with_prefix(self.held(), _ENDED)

    def revoke(self, run_id: str) -> None:
        """Free a dead run's locks and slots, without waiting for their leases to expire."""
        with self._database.write(leases.LOCK) as db:
            leases.revoke(db, run_id)

    def probe(self) -> None:
        """Raise unless a write can be committed."""
        with self._database.write() as db:
            row = _insert_marker(db, "probe", now())
            db.execute(tickets.delete().filter_by(id=row))

    def _try_acquire(self, ticket: dict[str, object], max_holders: int = 1) -> str | None:
        """Return None if the lock is acquired, and otherwise the holder's purpose."""
        order = (tickets.c.granted.desc(), tickets.c.priority.desc(), tickets.c.taken)
        queue = select(tickets).filter_by(lock=ticket["lock"]).order_by(*order)
        with self._database.write(leases.LOCK) as db:
            leases.drop_expired(db, tickets)
            waiters = db.execute(queue).all()
            if all(waiter.id != ticket["id"] for waiter in waiters):
                times = {"taken": now(), "expires": leases.expiry(self._database)}
                db.execute(tickets.insert().values(**ticket, **times, granted=False))
                waiters = db.execute(queue).all()
            if all(waiter.id != ticket["id"] for waiter in waiters[:max_holders]):
                return str(waiters[0].purpose)
            db.execute(tickets.update().filter_by(id=ticket["id"]).values(granted=True))
            return None


def _insert_marker(db: Connection, name: str, expires: datetime) -> str:
    """Insert a ticket that nobody owns or renews, and return its id."""
    row = uuid4().hex
    times = {"taken": now(), "expires": expires}
    db.execute(
        tickets.insert().values(id=row, lock=name, purpose="", priority=0, granted=True, **times)
    )
    return row


def _with_prefix(names: set[str], prefix: str) -> set[str]:
    return {name.removeprefix(prefix) for name in names if name.startswith(prefix)}
