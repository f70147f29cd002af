"""The process that flow runs and replicas are forked from: see `blocks.warm`."""

import socket
import sys
from contextlib import suppress
from importlib import import_module

from blocks.machine import gpus
from blocks.warm.server import serve

FLOWS = (
    "paddock.runner",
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
    "sqlalchemy.dialects.sqlite",
)
MODELS = (
    "gpu.classifier",
    "gpu.fidelity",
    "gpu.inspection",
    "gpu.quantizer",
    "gpu.server",
    "transformers.models.bert.modeling_bert",
    "transformers.models.llama.modeling_llama",
)


def preload() -> None:
    """CUDA does not survive a fork, so with a GPU each process imports torch by itself."""
    for module in FLOWS if gpus() else (*FLOWS, *MODELS):
        with suppress(Exception):  # Whoever needs it will say what is wrong.
            import_module(module)


if __name__ == "__main__":
    serve(socket.socket(fileno=int(sys.argv[1])), preload)
