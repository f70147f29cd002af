"""Warm starts: processes that are forked from one which has imported the libraries already.

Importing Prefect and torch is most of what a small flow run or a replica's start costs. So the
process that is started is only a proxy. It hands its arguments, environment and open files to the
server, passes signals on, and ends as its fork does. To its parent, it is the real thing.
"""

import os
import shlex
import socket
import sys
from pathlib import Path

from blocks.host.files import write_atomically
from blocks.host.forkserver import proxy

FOLDER = "PADDOCK_WARM_FOLDER"  # the variable that says where the server listens


def python() -> list[str]:
    """What to put before `-m module`."""
    folder = os.getenv(FOLDER)
    return python_in(Path(folder)) if folder else [sys.executable]


def python_in(folder: Path) -> list[str]:
    return [sys.executable, "-IS", proxy.__file__, str(folder)]


def executable() -> str:
    """`python()` as one file, for a library that takes no more."""
    if folder := os.getenv(FOLDER):
        script = Path(folder) / "python"
        write_atomically(script, f'#!/bin/sh\nexec {shlex.join(python())} "$@"\n', mode=0o700)
        if os.access(script, os.X_OK):
            return str(script)
    return sys.executable


def listen(folder: Path) -> socket.socket:
    """Whoever connects can run code, so only the owner may."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / proxy.SOCKET).unlink(missing_ok=True)
    listener = socket.socket(socket.AF_UNIX)
    proxy.at_socket(str(folder), listener.bind)
    (folder / proxy.SOCKET).chmod(0o600)
    listener.listen(128)
    return listener
