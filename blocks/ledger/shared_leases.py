"""Keeps a replica from sleep for many requests with one lease, so that chats rarely write."""

import threading
import time
from contextlib import ExitStack
from functools import cache

from blocks.ledger.gpu_slots import Slots
from blocks.ledger.sql.database import Database
from domain.deployment.gpu_slots import SlotRequest

JOIN_SECONDS = 2  # Also how long an eviction may wait for a replica that has just become idle.


class SharedLease:
    """Requests may join it for a moment. Its lease ends when the last of them has left."""

    def __init__(self, lease: ExitStack) -> None:
        self.is_open = True
        self._requests = 0
        self._changed = threading.Condition()
        threading.Thread(target=self._release, args=(lease,), daemon=True).start()

    def join(self) -> bool:
        """False if it has closed meanwhile. Like `leave`, it never waits for the ledger."""
        with self._changed:
            if self.is_open:
                self._requests += 1
            return self.is_open

    def leave(self) -> None:
        with self._changed:
            self._requests -= 1
            self._changed.notify()

    def _release(self, lease: ExitStack) -> None:
        time.sleep(JOIN_SECONDS)
        with lease, self._changed:
            self.is_open = False
            self._changed.wait_for(lambda: not self._requests)


class SharedLeases:
    def __init__(self, slots: Slots) -> None:
        self._slots = slots
        self._newest: dict[str, SharedLease] = {}

    def current(self, want: SlotRequest) -> SharedLease | None:
        """None if the replica sleeps, loads or drains."""
        if want.name not in self._slots.awake():
            return None
        if (use := self._newest.get(want.name)) and use.is_open:
            return use
        with ExitStack() as lease:  # Two that come at once each take a lease, which does no harm.
            if not lease.enter_context(self._slots.use_if_awake(want)):
                return None
            use = self._newest[want.name] = SharedLease(lease.pop_all())
            return use


@cache
def of_this_process(database: Database) -> SharedLeases:
    return SharedLeases(Slots(database))
