"""The platform's processes on one machine, each of which is started again when it dies."""

import socket
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from blocks.host.processes import ProcessTable
from domain.errors import PaddockError

MAX_DEATHS = 10
WITHIN_SECONDS = 300


@dataclass
class Service:
    """Its socket outlives it, so a restart keeps the port and requests wait instead of failing."""

    table: ProcessTable
    name: str
    module: str
    environment: Mapping[str, str]
    listener: socket.socket | None = None
    python: Sequence[str] = ()
    _deaths: list[float] = field(default_factory=list)

    def start(self) -> None:
        sockets = [self.listener.fileno()] if self.listener else []
        command = [self.module, *map(str, sockets)]
        self.table.start(self.name, command, self.environment, None, sockets, self.python)

    def check(self) -> None:
        if not self.table.running(self.name):
            said = self.table.output(self.name)
            raise PaddockError(
                f"The platform's {self.name} process ended: {said[-1] if said else 'killed'}",
                f"Its log is {self.table.log_file(self.name)}.",
            )

    def keep_up(self) -> bool:
        """Says whether it had to be restarted. Raises if it keeps dying."""
        if self.table.running(self.name):
            return False
        now = time.monotonic()
        self._deaths = [*(each for each in self._deaths if now - each < WITHIN_SECONDS), now]
        if len(self._deaths) >= MAX_DEATHS:
            self.check()
        self.table.stop(self.name, grace=0)
        if (log := self.table.log_file(self.name)).exists():
            log.replace(self.table.previous_log_file(self.name))
        self.start()
        return True
