"""The virtual environment that Paddock installs vLLM into, since their dependencies conflict."""

import fcntl
import os
import shutil
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from blocks.host.files import write_atomically
from blocks.host.pip import REPORT_SECONDS, Installation
from domain.deployment.engines import VLLM_VERSION
from domain.errors import PaddockError, StorageError, explain

FOLDER = "paddock-vllm"
INSTALL_BYTES = 15e9  # at the peak: the wheels, and the packages unpacked from them
_STAMP = "installed"


def bin_folder(home: Path) -> Path:
    """The folder with `vllm` and `ninja`, once they are installed. Append it to the PATH."""
    return _environment(home) / "bin"


def is_installed(home: Path) -> bool:
    """False also if the home has moved or its Python is gone, which breaks the environment."""
    programs = (bin_folder(home) / name for name in ("python", "vllm"))
    with suppress(FileNotFoundError):
        stamp = (_environment(home) / _STAMP).read_text("utf-8")
        return stamp == _stamp(home) and all(program.exists() for program in programs)
    return False


def is_being_installed(home: Path) -> bool:
    with suppress(FileNotFoundError), (home / FOLDER / "install.lock").open() as lock:
        return not _acquire(lock)
    return False


def install(home: Path, report: Callable[[str], None]) -> None:
    """Install vLLM unless it is there. A failure or an interrupt leaves no partial environment."""
    with _locked(home, report) as lock:
        if is_installed(home):
            return
        folder = _environment(home)
        shutil.rmtree(folder, ignore_errors=True)
        check_disk(home)
        installation = Installation(folder, lock, report)
        log = home / FOLDER / "install.log"
        try:
            installation.run(sys.executable, "vllm", VLLM_VERSION)
            if not (bin_folder(home) / "vllm").exists():
                raise PaddockError(
                    "pip put it outside its environment.", "Unset pip's target, prefix and root."
                )
            os.sync()  # After a power cut, the stamp must not vouch for files that were lost.
            write_atomically(folder / _STAMP, _stamp(home))
        except (PaddockError, OSError) as raised:
            error = explain(raised)
            raise type(error)(
                f"vLLM {VLLM_VERSION} could not be installed. {error.cause}",
                f"{error.remedy} pip's output is in {log}.".strip(),
            ) from None
        finally:
            shutil.rmtree(folder / "tmp" if is_installed(home) else folder, ignore_errors=True)
            with suppress(OSError):
                log.write_text("\n".join(installation.output) + "\n", "utf-8")
        for other in (home / FOLDER).iterdir():
            if other.is_dir() and other != folder:
                shutil.rmtree(other, ignore_errors=True)


def check_disk(home: Path) -> None:
    free = shutil.disk_usage(home / FOLDER if (home / FOLDER).exists() else home).free
    if free < INSTALL_BYTES:
        raise StorageError(
            f"Installing vLLM needs {INSTALL_BYTES / 1e9:.0f} GB of disk, "
            f"and {home} has {free / 1e9:.1f} GB free.",
            "Free some space, or move the home with PADDOCK_HOME.",
        )


def _environment(home: Path) -> Path:
    return home / FOLDER / VLLM_VERSION


def _stamp(home: Path) -> str:
    return f"{_environment(home).resolve()} {sys.implementation.cache_tag}"


@contextmanager
def _locked(home: Path, report: Callable[[str], None]) -> Iterator[int]:
    """Not filelock, whose descriptor a child cannot inherit."""
    (home / FOLDER).mkdir(parents=True, exist_ok=True)
    with (home / FOLDER / "install.lock").open("w") as lock:
        while not _acquire(lock):
            report("waiting for another installation to end")
            time.sleep(REPORT_SECONDS)
        yield lock.fileno()


def _acquire(lock: IO[str]) -> bool:
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
