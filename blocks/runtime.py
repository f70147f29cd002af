"""Where replicas run."""

import os
import socket
from contextlib import ExitStack
from pathlib import Path
from typing import Protocol

from prefect.blocks.core import Block
from pydantic import Field

from blocks.host import forkserver
from blocks.host.machine import slot_environment
from blocks.host.processes import ProcessTable
from blocks.model_cache import pinned
from domain.deployment.resources import Problem, ReplicaSpec


class Runtime(Protocol):
    def start(self, spec: ReplicaSpec, slot: int = 0) -> bool:
        """Start the replica. Returns False if it was already running."""

    def address(self, name: str) -> str | None:
        """The URL of a running replica, which may not be ready yet."""

    def problem(self, name: str) -> Problem | None:
        """What keeps the replica from becoming ready, other than loading."""

    def output(self, name: str) -> list[str]: ...

    def names(self) -> list[str]: ...

    def stop(self, name: str) -> None:
        """Stop the replica, if it exists, and wait until it is gone."""


class ProcessRuntime(Block):
    """Runs each replica as a process on this machine, listening on loopback."""

    _block_type_name = "Paddock Process Runtime"

    folder: Path = Field(description="Holds each replica's process id and output.")

    def start(self, spec: ReplicaSpec, slot: int = 0) -> bool:
        if self.address(spec.name):
            return False
        self.stop(spec.name)
        # The replica inherits a bound socket, so no one can take its port while it loads.
        with socket.socket() as listener, ExitStack() as pins:
            listener.bind(("127.0.0.1", 0))
            inherited = [listener.fileno()]
            command = ["gpu.server", *spec.arguments, "--socket", str(listener.fileno())]
            for role, folder in spec.uris.items():
                command += [f"--{role}", folder]
                inherited.append(pins.enter_context(pinned(Path(folder))))
            if spec.private:
                command += ["--parent", str(os.getpid())]
            environment = os.environ | {"HF_HUB_OFFLINE": "1"} | slot_environment(slot)
            port = listener.getsockname()[1]
            self._table.start(spec.name, command, environment, port, inherited, forkserver.python())
        return True

    def address(self, name: str) -> str | None:
        entry = self._table.running(name)
        return f"http://127.0.0.1:{entry.port}" if entry else None

    def problem(self, name: str) -> Problem | None:
        return None if self.address(name) else Problem.ended("\n".join(self.output(name)))

    def output(self, name: str) -> list[str]:
        return self._table.output(name)

    def names(self) -> list[str]:
        return self._table.names()

    def stop(self, name: str) -> None:
        self._table.stop(name)
        self._table.remove_logs(name)

    @property
    def _table(self) -> ProcessTable:
        return ProcessTable(self.folder)
