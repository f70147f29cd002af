"""Runs vLLM as a child process of the replica. If either one exits, so does the other."""

import atexit
import ctypes
import logging
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

import httpx
import torch
from tenacity import retry, retry_if_exception_type, wait_fixed

from domain.chat.params import MAX_INPUT_TOKENS, MAX_OUTPUT_TOKENS
from domain.deployment.artifact import USABLE_SHARE
from domain.errors import ReplicaError
from gpu.engine.remote import SERVED_NAME, RemoteEngine
from gpu.model.architecture import load_config
from gpu.model.inspection import context_length

MAX_MODEL_LENGTH = MAX_INPUT_TOKENS + 2 * MAX_OUTPUT_TOKENS  # a prompt, thoughts and a reply
ENVIRONMENT = {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "VLLM_HOST_IP": "127.0.0.1",  # for connections between its own processes
    "VLLM_MAX_STOP_STRINGS": "1024",
}
_PR_SET_PDEATHSIG = 1

log = logging.getLogger(__name__)


def start_vllm(folder: Path) -> RemoteEngine:
    """Start vLLM and wait until it is healthy. Call in the main thread, after any ranker loads."""
    program = shutil.which("vllm")
    if program is None:
        raise ReplicaError(
            "There is no `vllm` on the PATH.", "Install it, or set engine to builtin."
        )
    socket_folder = tempfile.mkdtemp(prefix="vllm-")
    atexit.register(shutil.rmtree, socket_folder, ignore_errors=True)
    socket = Path(socket_folder, "engine.sock")
    prctl = ctypes.CDLL(None).prctl
    child = subprocess.Popen(
        [program, "serve", str(folder), *_flags(folder, socket)],
        env=os.environ | ENVIRONMENT,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
        preexec_fn=lambda: prctl(_PR_SET_PDEATHSIG, signal.SIGTERM),
    )
    threading.Thread(target=_supervise, args=(child, socket_folder), daemon=True).start()
    with httpx.Client(transport=httpx.HTTPTransport(uds=str(socket))) as http:
        _wait_until_healthy(http)
    return RemoteEngine(folder, socket)


@retry(retry=retry_if_exception_type(httpx.HTTPError), wait=wait_fixed(0.25))
def _wait_until_healthy(http: httpx.Client) -> None:
    """There is no deadline: if vLLM fails to start, `_supervise` ends this process."""
    http.get("http://engine/health").raise_for_status()


def _flags(folder: Path, socket: Path) -> list[str]:
    share = USABLE_SHARE
    if torch.cuda.is_initialized():  # A ranker already uses GPU memory, and needs headroom.
        free, total = torch.cuda.mem_get_info()
        share = min(share, free / total - 0.05)
    return [
        *("--uds", str(socket)),
        *("--served-model-name", SERVED_NAME),
        *("--load-format", "safetensors"),
        *("--generation-config", "vllm"),  # The repo's own sampling defaults must not apply.
        *("--max-model-len", _max_model_length(folder)),
        *("--gpu-memory-utilization", f"{share:.2f}"),
        "--enable-prefix-caching",  # so that a request's candidates share its prompt
        "--disable-log-stats",
        "--disable-uvicorn-access-log",
    ]


def _max_model_length(folder: Path) -> str:
    """Specs share a replica, so it takes the longest request of any. Placement made room for it."""
    config = load_config(folder)
    if "longrope" in str(getattr(config.get_text_config(), "rope_parameters", "")):
        # `auto` would stop at the length before the model's context was extended.
        log.warning("vLLM applies LongRoPE's long factors to every request, also to short ones.")
        return str(min(context_length(config) or MAX_MODEL_LENGTH, MAX_MODEL_LENGTH))
    return "auto"  # the model's context, or as much of it as the GPU holds


def _supervise(child: "subprocess.Popen[str]", socket_folder: str) -> None:
    """Relay vLLM's output. When it exits, print its first error and exit too."""
    errors: list[str] = []

    def relay() -> None:
        for line in child.stdout or ():
            # Indented lines are not copied to submissions' logs.
            print(f"  {line}", end="", file=sys.stderr, flush=True)
            if not errors:
                errors.extend(re.findall(r"\w*Error: .+", line))

    reader = threading.Thread(target=relay, daemon=True)
    reader.start()
    code = child.wait()
    reader.join(timeout=2)  # Its own children may keep the pipe open.
    shutil.rmtree(socket_folder, ignore_errors=True)
    cause = errors[0] if errors else ""
    print(f"vLLM exited with code {code}. {cause}".strip(), file=sys.stderr, flush=True)
    os._exit(1)
