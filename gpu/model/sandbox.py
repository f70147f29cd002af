"""Runs a stranger's program, such as a chat template, with bounded time and memory."""

import os
import resource
import signal
from collections.abc import Callable
from contextlib import suppress

import psutil

CPU_SECONDS = 5
MEMORY_BYTES = 2**28
_STUCK_SECONDS = 120


def confined(work: Callable[[], str]) -> str | None:
    """What `work` gives, or None if it failed or passed a limit.

    It runs in a fork, which has nothing to import, and must not use torch: threads are not copied.
    """
    reader, writer = os.pipe()
    if (child := os.fork()) == 0:
        try:
            _limit()
            with os.fdopen(writer, "w", encoding="utf-8") as pipe:
                pipe.write(work())
            os._exit(0)
        finally:
            os._exit(1)
    os.close(writer)
    with os.fdopen(reader, "rb") as answer:
        result = answer.read()
    return None if os.waitpid(child, 0)[1] else result.decode()


def _limit() -> None:
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.alarm(_STUCK_SECONDS)  # Another thread may have held a lock during the fork.
    resource.setrlimit(resource.RLIMIT_CPU, (CPU_SECONDS, CPU_SECONDS))
    room = psutil.Process().memory_info().vms + MEMORY_BYTES
    with suppress(ValueError):  # macOS has no such limit, or a tighter one holds already.
        resource.setrlimit(resource.RLIMIT_AS, (room, room))
