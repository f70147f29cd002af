"""Runs untrusted code, such as a chat template, with time and memory limits."""

import os
import resource
import signal
from collections.abc import Callable
from contextlib import suppress

import psutil

CPU_SECONDS = 5
MEMORY_BYTES = 2**28
_TIMEOUT_SECONDS = 120


def run_sandboxed(work: Callable[[], str]) -> str | None:
    """Return the result of `work`, or None if it failed or exceeded a limit.

    It runs in a fork to avoid import time. It must not use torch, since a fork copies no threads.
    """
    reader, writer = os.pipe()
    child = os.fork()
    if child == 0:
        try:
            _apply_limits()
            with os.fdopen(writer, "w", encoding="utf-8") as pipe:
                pipe.write(work())
            os._exit(0)
        finally:
            os._exit(1)
    os.close(writer)
    with os.fdopen(reader, "rb") as output:
        result = output.read()
    _, status = os.waitpid(child, 0)
    return result.decode() if status == 0 else None


def _apply_limits() -> None:
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.alarm(_TIMEOUT_SECONDS)  # It deadlocks if a thread held a lock during the fork.
    resource.setrlimit(resource.RLIMIT_CPU, (CPU_SECONDS, CPU_SECONDS))
    limit_memory()


def limit_memory() -> None:
    max_memory = psutil.Process().memory_info().vms + MEMORY_BYTES
    with suppress(ValueError):  # macOS has no such limit, or a tighter one is already set.
        resource.setrlimit(resource.RLIMIT_AS, (max_memory, max_memory))
