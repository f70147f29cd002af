"""Tracks when this process last made progress, to tell a hung run from a slow one."""

import time

_last = time.monotonic()


def mark() -> None:
    """Record progress. Waiting in a queue counts too."""
    global _last
    _last = time.monotonic()


def seconds_since() -> float:
    return time.monotonic() - _last
