"""Forks twice per proxy: a supervisor that talks to the proxy, and its child, the worker."""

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

from blocks.host.forkserver.proxy import MAX_DESCRIPTORS

_PR_SET_PDEATHSIG = 1


def serve(listener: socket.socket, preload: Callable[[], None]) -> None:
    """Returns only in a worker, after its module ran. `preload` must leave no thread running."""
    # Workers keep the proxy's descriptor numbers, so stop preloaded libraries from taking them.
    reserved = [os.open(os.devnull, os.O_RDONLY) for _ in range(MAX_DESCRIPTORS)]
    preload()
    gc.freeze()  # Otherwise each worker's first collection would copy every page.
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while True:
        proxy, _ = listener.accept()
        if os.fork() == 0:
            break
        proxy.close()

    listener.close()
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    try:
        _, files, _, _ = socket.recv_fds(proxy, 1, MAX_DESCRIPTORS)
        with proxy.makefile("rb") as request:
            arguments, environment, folder, numbers = json.loads(request.readline())
        proxy.send(b"+")
    except (OSError, ValueError):  # The proxy was killed while it waited.
        os._exit(1)
    supervisor = os.getpid()
    if worker := os.fork():
        _supervise(worker, proxy, files)

    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != supervisor:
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
    # runpy warns about modules that are already imported, as preloaded ones are.
    warnings.filterwarnings("ignore", category=RuntimeWarning, module="runpy")
    runpy.run_module(arguments[0], run_name="__main__", alter_sys=True)


def _supervise(worker: int, proxy: socket.socket, files: list[int]) -> NoReturn:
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
