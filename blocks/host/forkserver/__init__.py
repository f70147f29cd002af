"""Warm starts: fork processes from a server that has already imported the libraries.

Importing Prefect and torch dominates the time of a small flow run or a replica start. So the
caller starts only a small proxy. The proxy sends its arguments, environment and open files to the
server, forwards signals, and exits with the fork's status. Its parent sees a normal process.
"""

import os
import shlex
import socket
import sys
from pathlib import Path

from blocks.host.files import write_atomically
from blocks.host.forkserver import proxy

FOLDER = "PADDOCK_WARM_FOLDER"  # the variable that holds the folder of the server's socket


def python() -> list[str]:
    """The command to use in place of `python` in `python -m module`."""
    folder = os.getenv(FOLDER)
    return python_in(Path(folder)) if folder else [sys.executable]


def python_in(folder: Path) -> list[str]:
    return [sys.executable, "-IS", proxy.__file__, str(folder)]


def executable() -> str:
    """`python()` as a single executable, for libraries that accept only a path."""
    if folder := os.getenv(FOLDER):
        script = Path(folder) / "python"
        write_atomically(script, f'#!/bin/sh\nexec {shlex.join(python())} "$@"\n', mode=0o700)
        if os.access(script, os.X_OK):
            return str(script)
    return sys.executable


def listen(folder: Path) -> socket.socket:
    """Anyone who connects can run code, so only the owner has access to the socket."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / proxy.SOCKET).unlink(missing_ok=True)
    listener = socket.socket(socket.AF_UNIX)
    proxy.at_socket(str(folder), listener.bind)
    (folder / proxy.SOCKET).chmod(0o600)
    listener.listen(128)
    return listener
