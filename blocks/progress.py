"""When this process last made progress, which tells a run that has hung from a slow one."""

import time

_last = time.monotonic()


def mark() -> None:
    """Work has advanced, or is waiting its turn."""
    global _last
    _last = time.monotonic()


def seconds_since() -> float:
    return time.monotonic() - _last
