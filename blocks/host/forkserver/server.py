"""Forks twice for each proxy: a keeper, which speaks with the proxy, and under it the worker."""

import ctypes
import gc
import json
import os
import runpy
import signal
import socket
import sys
import threading
import warnings
from collections.abc import Callable
from contextlib import suppress
from typing import NoReturn

from blocks.host.forkserver.proxy import DESCRIPTORS

_PR_SET_PDEATHSIG = 1


def serve(listener: socket.socket, preload: Callable[[], None]) -> None:
    """Returns only in a worker, when its module has. `preload` must leave no thread running."""
    # A worker's files keep their numbers, which no library may have taken by then.
    reserved = [os.open(os.devnull, os.O_RDONLY) for _ in range(DESCRIPTORS)]
    preload()
    gc.freeze()  # Or each worker's first collection would copy every page.
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while True:
        proxy, _ = listener.accept()
        if os.fork() == 0:
            break
        proxy.close()

    listener.close()
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    try:
        _, files, _, _ = socket.recv_fds(proxy, 1, DESCRIPTORS)
        with proxy.makefile("rb") as order:
            arguments, environment, folder, numbers = json.loads(order.readline())
        proxy.send(b"+")
    except (OSError, ValueError):  # The proxy was killed while it waited.
        os._exit(1)
    keeper = os.getpid()
    if worker := os.fork():
        _keep(worker, proxy, files)

    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != keeper:
        os._exit(1)
    proxy.close()
    os.setsid()
    for descriptor in reserved:
        os.close(descriptor)
    for file, number in zip(files, numbers, strict=True):
        os.dup2(file, number)
        os.close(file)
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    sys.argv = arguments
    warnings.filterwarnings("ignore", category=RuntimeWarning, module="runpy")  # It is imported.
    runpy.run_module(arguments[0], run_name="__main__", alter_sys=True)


def _keep(worker: int, proxy: socket.socket, files: list[int]) -> NoReturn:
    def relay() -> None:
        with suppress(OSError):
            while number := proxy.recv(1):
                os.kill(worker, number[0])
        with suppress(ProcessLookupError):
            os.kill(worker, signal.SIGKILL)

    for file in files:
        os.close(file)
    threading.Thread(target=relay, daemon=True).start()
    code = os.waitstatus_to_exitcode(os.waitpid(worker, 0)[1])
    with suppress(OSError):
        proxy.send(str(code).encode())
    os._exit(0)
