"""Runs vLLM as a child process of the replica. If either one exits, so does the other."""

import atexit
import ctypes
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
from collections import deque
from collections.abc import Callable, Mapping
from pathlib import Path

import httpx
from tenacity import retry, retry_if_exception_type, wait_fixed

from domain.deployment.resources import CANNOT_LOAD
from domain.errors import ReplicaError
from gpu.engine.vllm.fatal_error import engine_was_killed, fatal_error

KEPT_LINES = 2000
_PR_SET_PDEATHSIG = 1


class VllmProcess:
    """Create it in the main thread: the kernel ends the child when that thread ends."""

    def __init__(self, flags: Callable[[Path], list[str]], environment: Mapping[str, str]) -> None:
        """`flags` returns the arguments of `vllm serve` for a socket."""
        program = shutil.which("vllm")
        if program is None:
            raise ReplicaError(
                "There is no `vllm` on the PATH.", "Install it, or set engine to builtin."
            )
        self.has_generated = False
        # Not in TMPDIR, which is inside the home: a socket's path may have only 107 bytes.
        self.socket = Path(tempfile.mkdtemp(prefix="vllm-", dir="/tmp"), "engine.sock")
        atexit.register(shutil.rmtree, self.socket.parent, ignore_errors=True)
        prctl = ctypes.CDLL(None).prctl
        self._child = subprocess.Popen(
            [program, "serve", *flags(self.socket)],
            env={**os.environ, **environment, "VLLM_RPC_BASE_PATH": str(self.socket.parent)},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
            preexec_fn=lambda: prctl(_PR_SET_PDEATHSIG, signal.SIGTERM),
        )
        self._output: deque[str] = deque(maxlen=KEPT_LINES)
        self._printing = threading.Lock()
        threading.Thread(target=self._supervise, daemon=True).start()

    def call(self, method: str, path: str) -> httpx.Response:
        with httpx.Client(transport=httpx.HTTPTransport(uds=str(self.socket))) as http:
            return http.request(method, f"http://engine{path}", timeout=None).raise_for_status()

    @retry(retry=retry_if_exception_type(httpx.HTTPError), wait=wait_fixed(0.25))
    def wait_until_healthy(self) -> None:
        """There is no deadline: if vLLM fails to start, `_supervise` ends this process."""
        self.call("GET", "/health")

    def _relay(self) -> None:
        for line in self._child.stdout or ():
            with self._printing:
                self._output.append(line)
                # Indented lines are not copied to submissions' logs.
                print(f"  {line.rstrip()}", file=sys.stderr, flush=True)

    def _supervise(self) -> None:
        reader = threading.Thread(target=self._relay, daemon=True)
        reader.start()
        code = self._child.wait()
        reader.join(timeout=2)  # Its own children may keep the pipe open.
        shutil.rmtree(self.socket.parent, ignore_errors=True)
        with self._printing:
            print(self._last_line(code), file=sys.stderr, flush=True)
            os._exit(1)

    def _last_line(self, code: int) -> str:
        """A model that cannot load is not tried again, but one whose process was killed is."""
        if code in (-signal.SIGKILL, -signal.SIGTERM):
            return f"vLLM exited with code {code}."
        error = fatal_error(self._output)
        may_work_again = self.has_generated or code == 0 or engine_was_killed(error)
        prefix = "" if may_work_again else CANNOT_LOAD
        return f"{prefix}vLLM exited with code {code}. {error}".strip()
