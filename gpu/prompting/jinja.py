"""Runs chat templates in a worker process, which is replaced if a template exceeds its limits."""

import json
import subprocess
import sys
import threading
from contextlib import suppress

from domain.chat.repo_template import TemplateRefusal
from domain.errors import UnusableModel


class _Worker:
    """Not a fork for each request: forking a process that holds a large model is slow."""

    def __init__(self) -> None:
        self._process: subprocess.Popen[str] | None = None
        self._lock = threading.Lock()

    def ask(self, request: str) -> str:
        """The answer, or "" if the worker ended. It also ends when this process closes its pipe."""
        with self._lock:
            if self._process is None or self._process.poll() is not None:
                self._process = subprocess.Popen(
                    [sys.executable, "-P", "-m", "gpu.prompting.template_worker"],
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    stderr=subprocess.DEVNULL,
                    text=True,
                )
            assert self._process.stdin and self._process.stdout
            with suppress(BrokenPipeError):
                print(request, file=self._process.stdin, flush=True)
            answer: str = self._process.stdout.readline()
            if not answer:
                self._process.wait()
            return answer


_worker = _Worker()


def run_template(
    template: str, tokens: dict[str, str], messages: list[dict[str, object]], **variables: object
) -> str:
    request = {"chat_template": template, "conversations": [messages], **tokens, **variables}
    line = _worker.ask(json.dumps(request))
    if not line:
        raise UnusableModel("The chat template takes too much time or memory.", "Fix or remove it.")
    answer: dict[str, str] = json.loads(line)
    if "error" in answer:
        raise TemplateRefusal(f"The chat template raised an error: {answer['error'].rstrip('.')}.")
    return answer["prompt"]
