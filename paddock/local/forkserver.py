"""The process that flow runs and replicas are forked from: see `blocks.host.forkserver`."""

import socket
import sys
from contextlib import suppress
from importlib import import_module

from blocks.host.forkserver.server import serve
from blocks.host.machine import gpus

FLOWS = (
    "paddock.local.runner",
    "anyio._backends._asyncio",
    "flows.deploy",
    "flows.judge",
    "flows.profile",
    "flows.quantize",
    "flows.reconcile",
    "flows.score",
    "flows.train_reward",
    "prefect._internal.metrics",
    "prefect.flow_engine",
    "prefect.task_engine",
    "prefect.utilities.visualization",
    "sqlalchemy.dialects.sqlite",
)


def preload() -> None:
    """CUDA does not survive a fork, so with a GPU each process imports torch by itself."""
    for module in FLOWS if gpus() else (*FLOWS, "gpu.preload"):
        with suppress(Exception):  # The process that needs the module will report the error.
            import_module(module)


if __name__ == "__main__":
    serve(socket.socket(fileno=int(sys.argv[1])), preload)
