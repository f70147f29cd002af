"""Starts the platform's processes on one machine, and restarts them when they die."""

import socket
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from blocks.host.processes import ProcessTable
from domain.errors import PaddockError

# Give up on a process that dies this many times within the window.
MAX_CRASHES = 10
CRASH_WINDOW_SECONDS = 300


@dataclass
class Service:
    """A supervised process. Its socket stays open across restarts, so requests wait, not fail."""

    table: ProcessTable
    name: str
    module: str
    environment: Mapping[str, str]
    listener: socket.socket | None = None
    python: Sequence[str] = ()
    _crash_times: list[float] = field(default_factory=list)

    def start(self) -> None:
        sockets = [self.listener.fileno()] if self.listener else []
        command = [self.module, *map(str, sockets)]
        self.table.start(self.name, command, self.environment, None, sockets, self.python)

    def check(self) -> None:
        """Raise an error if the process has exited."""
        if self.table.running(self.name):
            return
        lines = self.table.output(self.name)
        detail = f"Last log line: {lines[-1]}" if lines else "It was killed."
        raise PaddockError(
            f"The platform's {self.name} process exited. {detail}",
            f"Its log is {self.table.log_file(self.name)}.",
        )

    def restart_if_dead(self) -> bool:
        """Return whether the process was restarted. Raise an error if it keeps crashing."""
        if self.table.running(self.name):
            return False
        now = time.monotonic()
        self._crash_times = [at for at in self._crash_times if now - at < CRASH_WINDOW_SECONDS]
        self._crash_times.append(now)
        if len(self._crash_times) >= MAX_CRASHES:
            self.check()
        self.table.stop(self.name, grace=0)
        log = self.table.log_file(self.name)
        if log.exists():
            log.replace(self.table.previous_log_file(self.name))
        self.start()
        return True
