"""Runs pip, and turns its output into progress and errors that hold no credentials."""

import errno
import os
import re
import signal
import subprocess
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

from domain.errors import PaddockError, StorageError, Unavailable

REPORT_SECONDS = 1
_UNITS = {"bytes": 1, "kB": 1e3, "MB": 1e6, "GB": 1e9}
_FILE = re.compile(
    r"(?:Downloading|Using cached) (?:\S*/)?(\S+?)-\d\S* \(([\d.]+) (bytes|kB|MB|GB)\)"
)
_UNPACKING = "Installing collected packages: "
_NETWORK = re.compile(r"connection broken|Max retries exceeded|timed out|incomplete-download", re.I)


def redact(line: str) -> str:
    """Keep only a URL's host and wheel. Indexes take tokens in the user, the path or the query."""
    line = re.sub(r"(url: |': )/\S*", r"\1/...", line)  # as urllib3 quotes a request's path
    return re.sub(r"\S*(://|@)\S*", lambda found: _redact_url(found[0]), line)


def _redact_url(url: str) -> str:
    scheme = re.match(r"(\W*[\w+]+://)?", url)
    assert scheme
    location = url[scheme.end() :].rpartition("@")[2]
    host, *path = re.split(r"[?#]", location)[0].split("/")
    wheel = path[-1] if path and ".whl" in path[-1] else ""
    return f"{scheme[0]}{host}/.../{wheel}" if path else f"{scheme[0]}{host}"


class Installation:
    """Installs one requirement into a new virtual environment."""

    def __init__(self, folder: Path, lock: int, report: Callable[[str], None]) -> None:
        """Each child inherits the descriptor `lock`, so that even an orphan keeps others out."""
        self.output: list[str] = []
        self._folder = folder
        self._lock = lock
        self._report = report

    def run(self, python: str, name: str, version: str) -> None:
        # -I, or packages on the PYTHONPATH would count as installed.
        self._run([python, "-I", "-m", "venv", str(self._folder)])
        pip = [str(self._folder / "bin" / "python"), "-I", "-u", "-m", "pip", "install"]
        options = ["--no-input", "--no-user", "--progress-bar=off", "--disable-pip-version-check"]
        self._run([*pip, *options, f"--only-binary={name}", f"{name}=={version}"])

    def _run(self, command: Sequence[str]) -> None:
        scratch = self._folder / "tmp"  # The wheels may not fit into /tmp, which is often RAM.
        scratch.mkdir(parents=True, exist_ok=True)
        with subprocess.Popen(
            command,
            env=os.environ | {"TMPDIR": str(scratch)},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
            pass_fds=[self._lock],
            process_group=0,
        ) as child:
            reader = threading.Thread(target=self._read, args=(child,))
            reader.start()
            try:
                while reader.is_alive():
                    self._report(self._progress())
                    reader.join(REPORT_SECONDS)
            except BaseException:
                with suppress(ProcessLookupError):
                    os.killpg(child.pid, signal.SIGKILL)
                reader.join()
                raise
        if child.returncode:
            raise self._failure(child.returncode)

    def _read(self, child: "subprocess.Popen[str]") -> None:
        for line in child.stdout or ():
            self.output.append(redact(line.rstrip()))

    def _progress(self) -> str:
        lines = list(self.output)
        if unpacking := next((line for line in lines if line.startswith(_UNPACKING)), None):
            done = len(list(self._folder.glob("lib/*/site-packages/*.dist-info/REQUESTED")))
            total = unpacking.count(",") + 1
            installed = len(list(self._folder.glob("lib/*/site-packages/*.dist-info")))
            return f"unpacking package {min(total, installed - done + 1)} of {total}"
        if lines and _NETWORK.search(lines[-1]):
            return "the package index does not answer, trying again"
        files = [
            found for line in lines if ".metadata" not in line and (found := _FILE.search(line))
        ]
        if not files:
            return "finding the packages"
        *earlier, last = files
        size = sum(float(each[2]) * _UNITS[each[3]] for each in earlier)
        return f"downloading {last[1]} ({last[2]} {last[3]}), {size / 1e9:.1f} GB so far"

    def _failure(self, code: int) -> PaddockError:
        text = "\n".join(self.output)
        if any(os.strerror(each) in text for each in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)):
            return StorageError("The disk is full.", "Free space for the home and for pip's cache.")
        if "ensurepip is not" in text:
            return PaddockError(
                "This Python cannot create virtual environments.",
                "On Debian and Ubuntu, install python3-venv.",
            )
        if code < 0:
            return PaddockError(f"pip was killed by signal {-code}.", "Check the free memory.")
        lines = [line.strip() for line in self.output if line.strip()]
        errors = [line[7:] for line in lines if line.lower().startswith("error: ")]
        errors = [each for each in errors if not re.match("ResolutionImpossible|Exception:", each)]
        reason = (errors or lines or [f"exit code {code}"])[-1][:400]
        if "conflicting dependencies" not in reason and _NETWORK.search(text):
            return Unavailable(
                f"pip could not reach its package index: {reason}",
                "Check the network, and pip's proxy and index settings.",
            )
        conflict = re.search(r"The conflict is caused by:\n((?: +.+\n)+)", text)
        if conflict:
            reason += " " + "; ".join(line.strip() for line in conflict[1].splitlines())[:400]
        return PaddockError(f"pip said: {reason}", "Check pip's configuration.")
