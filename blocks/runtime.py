"""Where replicas run."""

import os
import socket
from pathlib import Path

from prefect.blocks.core import Block
from pydantic import Field

from blocks.machine import slot_environment
from blocks.processes import ProcessTable
from domain.resources import ReplicaSpec


class ProcessRuntime(Block):
    """Runs each replica as a process on this machine, listening on loopback."""

    _block_type_name = "Paddock Process Runtime"

    folder: Path = Field(description="Holds each replica's process id and output.")

    def start(self, spec: ReplicaSpec, slot: int = 0) -> bool:
        """Start the replica, unless it runs. Says whether it had to."""
        if self.address(spec.name):
            return False
        self.stop(spec.name)
        # The replica inherits a bound socket, so no one can take its port while it loads.
        with socket.socket() as listener:
            listener.bind(("127.0.0.1", 0))
            command = ["gpu.server", "--name", spec.name, "--socket", str(listener.fileno())]
            command += ["--model", spec.model_uri] if spec.model_uri else []
            command += ["--ranker", spec.ranker_uri] if spec.ranker_uri else []
            command += ["--parent", str(os.getpid())] if spec.private else []
            environment = os.environ | {"HF_HUB_OFFLINE": "1"} | slot_environment(slot)
            port = listener.getsockname()[1]
            self._table.start(spec.name, command, environment, port, [listener.fileno()])
        return True

    def address(self, name: str) -> str | None:
        """The replica's URL while it runs. It may not be ready yet."""
        entry = self._table.running(name)
        return f"http://127.0.0.1:{entry.port}" if entry else None

    def output(self, name: str) -> list[str]:
        return self._table.output(name)

    def names(self) -> list[str]:
        return self._table.names()

    def stop(self, name: str) -> None:
        self._table.stop(name)
        self._table.log_file(name).unlink(missing_ok=True)

    @property
    def _table(self) -> ProcessTable:
        return ProcessTable(self.folder)
