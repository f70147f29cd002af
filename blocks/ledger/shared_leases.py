"""Keeps a replica awake with one lease for many requests, so that chats rarely write."""

import threading
import time
from contextlib import ExitStack
from functools import cache

from blocks.ledger.gpu_slots import Slots
from blocks.ledger.sql.database import Database
from domain.deployment.gpu_slots import SlotRequest

JOIN_SECONDS = 2  # Also how long an eviction may wait for a replica that has just become idle.


class SharedLease:
    """Open to new requests for `JOIN_SECONDS`, then released when the last request leaves."""

    def __init__(self, lease: ExitStack) -> None:
        self.is_open = True
        self._requests = 0
        self._changed = threading.Condition()
        threading.Thread(target=self._release, args=(lease,), daemon=True).start()

    def join(self) -> bool:
        """Returns False if the lease has closed. Like `leave`, it never blocks on the ledger."""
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

    def current(self, request: SlotRequest) -> SharedLease | None:
        """An open lease, or None if the replica is asleep, loading or draining."""
        if request.name not in self._slots.awake():
            return None
        newest = self._newest.get(request.name)
        if newest and newest.is_open:
            return newest
        with ExitStack() as lease:  # Concurrent callers may each take a lease, which is harmless.
            if not lease.enter_context(self._slots.use_if_awake(request)):
                return None
            newest = SharedLease(lease.pop_all())
            self._newest[request.name] = newest
            return newest


@cache
def of_this_process(database: Database) -> SharedLeases:
    return SharedLeases(Slots(database))
