"""vLLM as a child of the replica: when either of the two ends, so does the other."""

import atexit
import ctypes
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import suppress
from pathlib import Path

import httpx
import torch

from domain.deployment.artifact import USABLE_SHARE
from domain.errors import ReplicaError
from gpu.engine.remote import SERVED_NAME, RemoteEngine
from gpu.model.architecture import load_config
from gpu.model.inspection import context_length

LONGEST_REQUEST = 4096 + 512  # tokens
ENVIRONMENT = {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "VLLM_HOST_IP": "127.0.0.1",  # where its own processes meet
    "VLLM_MAX_STOP_STRINGS": "1024",
}
_PR_SET_PDEATHSIG = 1


def start_vllm(folder: Path) -> RemoteEngine:
    """Returns once it answers. Call it in the main thread, after any ranker has been loaded."""
    if (program := shutil.which("vllm")) is None:
        raise ReplicaError(
            "There is no `vllm` on the PATH.", "Install it, or set engine to builtin."
        )
    private = tempfile.mkdtemp(prefix="vllm-")
    atexit.register(shutil.rmtree, private, ignore_errors=True)
    socket, prctl = Path(private, "engine.sock"), ctypes.CDLL(None).prctl
    child = subprocess.Popen(
        [program, "serve", str(folder), *_flags(folder, socket)],
        env=os.environ | ENVIRONMENT,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
        preexec_fn=lambda: prctl(_PR_SET_PDEATHSIG, signal.SIGTERM),
    )
    threading.Thread(target=_supervise, args=(child, private), daemon=True).start()
    with httpx.Client(transport=httpx.HTTPTransport(uds=str(socket))) as http:
        while True:
            with suppress(httpx.TransportError):
                if http.get("http://engine/health").is_success:
                    return RemoteEngine(folder, socket)
            time.sleep(0.25)


def _flags(folder: Path, socket: Path) -> list[str]:
    length = min(context_length(load_config(folder)) or LONGEST_REQUEST, LONGEST_REQUEST)
    share = USABLE_SHARE
    if torch.cuda.is_initialized():  # A ranker has its part of the GPU, and needs room to work.
        free, total = torch.cuda.mem_get_info()
        share = min(share, free / total - 0.05)
    return [
        *("--uds", str(socket)),
        *("--served-model-name", SERVED_NAME),
        *("--load-format", "safetensors"),
        *("--generation-config", "vllm"),  # The repo's own sampling defaults must not apply.
        *("--max-model-len", str(length)),
        *("--gpu-memory-utilization", f"{share:.2f}"),
        "--enable-prefix-caching",  # which the candidates of one request share
        "--disable-log-stats",
        "--disable-uvicorn-access-log",
    ]


def _supervise(child: "subprocess.Popen[str]", private: str) -> None:
    """Indenting keeps its lines from submissions' logs. Its first error is the cause."""
    errors: list[str] = []

    def relay() -> None:
        for line in child.stdout or ():
            print(f"  {line}", end="", file=sys.stderr, flush=True)
            errors.extend(re.findall(r"\w*Error: .+", line) if not errors else ())

    reader = threading.Thread(target=relay, daemon=True)
    reader.start()
    code = child.wait()
    reader.join(timeout=2)  # Its own children may keep the pipe open.
    shutil.rmtree(private, ignore_errors=True)
    print(
        f"vLLM ended with code {code}. {''.join(errors[:1])}".strip(), file=sys.stderr, flush=True
    )
    os._exit(1)
