"""Checks that the ledger is writable, for /health and /metrics."""

import threading
import time

from blocks.ledger import Ledger
from domain.errors import PaddockError

CACHE_SECONDS = 2


class LedgerCheck:
    """Each check is a write and anyone can trigger it, so one runs at a time and is cached."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._lock = threading.Lock()
        self._error: PaddockError | None = None
        self._expires = 0.0

    def error(self) -> PaddockError | None:
        if time.monotonic() >= self._expires and self._lock.acquire(blocking=False):
            try:
                self._ledger.check_writable()
                self._error = None
            except PaddockError as error:
                self._error = error
            finally:
                self._expires = time.monotonic() + CACHE_SECONDS
                self._lock.release()
        return self._error
