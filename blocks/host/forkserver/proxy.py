"""`proxy.py FOLDER -m module ...`. It runs as a script, and imports little, to start at once."""

import json
import os
import signal
import socket
import sys
from collections.abc import Callable

SOCKET = "warm.sock"
DESCRIPTORS = 253  # Those below this number are handed over. One message holds no more.


def at_socket(folder: str, use: Callable[[str], None]) -> None:
    """A socket's path may have only 107 bytes, so it goes through the open folder."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        use(f"/proc/self/fd/{descriptor}/{SOCKET}")
    finally:
        os.close(descriptor)


def _hand_over(folder: str, arguments: list[str]) -> socket.socket | None:
    numbers = map(int, os.listdir("/proc/self/fd"))  # noqa: PTH208
    files = [n for n in numbers if os.access(f"/proc/self/fd/{n}", os.F_OK)]
    if arguments[0] != "-m" or max(files) >= DESCRIPTORS:
        return None
    server = socket.socket(socket.AF_UNIX)
    order = [arguments[1:], dict(os.environ), os.getcwd(), files]  # noqa: PTH109
    try:
        at_socket(folder, server.connect)
        socket.send_fds(server, [b" "], files)
        server.sendall(json.dumps(order).encode() + b"\n")
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            signal.signal(number, lambda number, _: server.send(bytes([number])))
        return server if server.recv(1) else None
    except OSError:
        return None


def main(folder: str, *arguments: str) -> None:
    server = _hand_over(folder, list(arguments))
    if server is None:
        os.execv(sys.executable, [sys.executable, *arguments])
    try:
        code = int(server.recv(8))
    except (OSError, ValueError):
        code = -signal.SIGKILL
    if code < 0:
        if -code != signal.SIGKILL:
            signal.signal(-code, signal.SIG_DFL)
        os.kill(os.getpid(), -code)
    os._exit(code)


if __name__ == "__main__":
    main(*sys.argv[1:])
