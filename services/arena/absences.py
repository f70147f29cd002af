"""Keeps the endpoints that have failed out of battles, for longer after each failure in a row."""

import time

from domain.errors import EndpointRateLimited, EndpointRejected, PaddockError

FIRST_SECONDS = 30
MAX_SECONDS = 900


class Absences:
    def __init__(self) -> None:
        self._failures: dict[str, int] = {}  # in a row, by submission id
        self._until: dict[str, float] = {}

    def current(self) -> frozenset[str]:
        now = time.monotonic()
        return frozenset(name for name, until in self._until.items() if until > now)

    def failed(self, name: str, retry_after: float | None = None) -> float:
        """Return the seconds of its absence. Battles that fail together count once."""
        now = time.monotonic()
        if name not in self.current():
            failures = self._failures.get(name, 0)
            self._failures[name] = failures + 1
            self._until[name] = now + min(MAX_SECONDS, retry_after or FIRST_SECONDS * 2**failures)
        return self._until[name] - now

    def after(self, name: str, error: PaddockError) -> str:
        """Start an absence unless only one request was refused. Returns a sentence for the log."""
        if isinstance(error, EndpointRejected):
            return ""
        retry_after = error.retry_after if isinstance(error, EndpointRateLimited) else None
        return f" It stays out of battles for {self.failed(name, retry_after):.0f} s."

    def answered(self, name: str) -> None:
        self._failures.pop(name, None)
