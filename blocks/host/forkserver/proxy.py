"""`proxy.py FOLDER -m module ...`. Runs as a script with few imports, to start quickly."""

import json
import os
import signal
import socket
import sys
from collections.abc import Callable

SOCKET = "warm.sock"
MAX_DESCRIPTORS = 253  # the most that one socket message can carry


def at_socket(folder: str, use: Callable[[str], None]) -> None:
    """Call `use` with a short path to the socket, since socket paths are limited to 107 bytes."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        use(f"/proc/self/fd/{descriptor}/{SOCKET}")
    finally:
        os.close(descriptor)


def _send_to_server(folder: str, arguments: list[str]) -> socket.socket | None:
    numbers = map(int, os.listdir("/proc/self/fd"))  # noqa: PTH208
    files = [n for n in numbers if os.access(f"/proc/self/fd/{n}", os.F_OK)]
    if arguments[0] != "-m" or max(files) >= MAX_DESCRIPTORS:
        return None
    server = socket.socket(socket.AF_UNIX)
    request = [arguments[1:], dict(os.environ), os.getcwd(), files]  # noqa: PTH109
    try:
        at_socket(folder, server.connect)
        socket.send_fds(server, [b" "], files)
        server.sendall(json.dumps(request).encode() + b"\n")
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            signal.signal(number, lambda number, _: server.send(bytes([number])))
        return server if server.recv(1) else None
    except OSError:
        return None


def main(folder: str, *arguments: str) -> None:
    server = _send_to_server(folder, list(arguments))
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
