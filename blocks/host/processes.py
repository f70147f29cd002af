"""Child processes that other processes can find and stop, even after their parent is gone."""

import os
import subprocess
import sys
import threading
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from uuid import uuid4

import psutil

from blocks.host.files import write_atomically
from domain.values import Value

# A process is ours if its environment has our mark. Descendants inherit the mark, and an
# unrelated process with a recycled pid does not have it.
_MARK = "PADDOCK_PROCESS_MARK"
MAX_LOG_BYTES = 5_000_000


class Entry(Value):
    pid: int
    mark: str
    port: int | None = None


class ProcessTable:
    """A folder with an entry and a log for each named process."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def start(
        self,
        name: str,
        module: Sequence[str],
        environment: Mapping[str, str],
        port: int | None = None,
        pass_fds: Sequence[int] = (),
        python: Sequence[str] = (),
    ) -> None:
        """Run `python -m` in a new session, with the working directory kept off `sys.path`."""
        self._folder.mkdir(parents=True, exist_ok=True)
        entry = Entry(pid=0, mark=uuid4().hex, port=port)
        write_atomically(self._entry_file(name), entry.model_dump_json())
        mark = self._mark(entry)
        with self.log_file(name).open("ab") as log:  # Appending survives a rotation.
            log.truncate(0)
            child = subprocess.Popen(
                [*(python or [sys.executable]), "-m", *module],
                cwd=self._folder,
                env={**environment, _MARK: mark, "PYTHONSAFEPATH": "1", "PYTHONUNBUFFERED": "1"},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=subprocess.STDOUT,
                pass_fds=pass_fds,
                start_new_session=True,
            )
        while child.poll() is None and not _is_marked(child.pid, mark):
            time.sleep(0.01)
        threading.Thread(target=child.wait, daemon=True).start()
        entry = entry.model_copy(update={"pid": child.pid})
        write_atomically(self._entry_file(name), entry.model_dump_json())

    def running(self, name: str) -> Entry | None:
        entry = self._entry(name)
        return entry if entry and _is_marked(entry.pid, self._mark(entry)) else None

    def names(self) -> list[str]:
        return sorted(path.stem for path in self._folder.glob("*.json"))

    def stop(self, name: str, grace: float = 5) -> None:
        """Terminate the process and its descendants. Kill those left after `grace` seconds."""
        if entry := self._entry(name):
            _terminate(self._mark(entry), grace)
        self._entry_file(name).unlink(missing_ok=True)

    def log_file(self, name: str) -> Path:
        return self._folder / f"{name}.log"

    def previous_log_file(self, name: str) -> Path:
        return self._folder / f"{name}.previous.log"

    def rotate_logs(self) -> None:
        """Copy the tail of each oversized log and truncate it, since its process keeps it open."""
        for name in self.names():
            log = self.log_file(name)
            with suppress(OSError):  # It has just been removed, or the disk is full.
                if log.stat().st_size <= MAX_LOG_BYTES:
                    continue
                with log.open("r+b") as file:
                    file.seek(-MAX_LOG_BYTES, os.SEEK_END)
                    tail = file.read()[-MAX_LOG_BYTES:]  # It may have grown since the seek.
                    file.truncate(0)
                self.previous_log_file(name).write_bytes(tail)

    def remove_logs(self, name: str) -> None:
        for file in (self.log_file(name), self.previous_log_file(name)):
            file.unlink(missing_ok=True)

    def output(self, name: str) -> list[str]:
        """The complete lines that the process has written."""
        try:
            return self.log_file(name).read_text("utf-8", errors="replace").split("\n")[:-1]
        except FileNotFoundError:
            return []

    def _mark(self, entry: Entry) -> str:
        """Includes the folder, so that a copy of it cannot stop the original's processes."""
        return f"{entry.mark} {self._folder}"

    def _entry(self, name: str) -> Entry | None:
        try:
            return Entry.model_validate_json(self._entry_file(name).read_bytes())
        except FileNotFoundError:
            return None

    def _entry_file(self, name: str) -> Path:
        return self._folder / f"{name}.json"


def _terminate(mark: str, grace: float) -> None:
    deadline = time.monotonic() + grace
    signalled: set[psutil.Process] = set()
    while remaining := _marked(mark) | set(filter(_is_alive, signalled)):
        overdue = time.monotonic() >= deadline
        for process in remaining:
            with suppress(psutil.Error):
                if overdue:
                    process.kill()
                elif process not in signalled:
                    process.terminate()
        signalled |= remaining
        time.sleep(0.05)


def _marked(mark: str) -> set[psutil.Process]:
    others = (process for process in psutil.process_iter() if process.pid != os.getpid())
    return {process for process in others if _is_marked(process.pid, mark)}


def _is_marked(pid: int, mark: str) -> bool:
    try:
        return psutil.Process(pid).environ().get(_MARK) == mark
    except (psutil.Error, OSError):
        return False


def _is_alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False
