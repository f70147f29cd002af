import os
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from blocks.host import forkserver
from tests.support.platform import until

pytestmark = [
    pytest.mark.timeout(60),
    pytest.mark.skipif(sys.platform != "linux", reason="warm starts need Linux"),
]

SERVER = """
import socket, sys
from blocks.host.forkserver.server import serve
serve(socket.socket(fileno=int(sys.argv[1])), lambda: __import__("wave"))
"""
PROBE = """
import os, signal, sys
signal.signal(signal.SIGTERM, lambda *_: sys.exit(3))
os.write(int(sys.argv[1]), f"{os.getpid()} {'wave' in sys.modules} {os.environ['WORD']}".encode())
print(input(), os.getcwd())
"""


@pytest.fixture
def folder(tmp_path):
    folder = tmp_path / ("a path too long for a socket " * 4)
    (tmp_path / "probe.py").write_text(PROBE)
    with forkserver.listen(folder) as listener:
        command = [sys.executable, "-c", SERVER, str(listener.fileno())]
        paths = {"PYTHONPATH": f"{tmp_path}:{Path(__file__).parents[3]}"}
        server = subprocess.Popen(command, pass_fds=[listener.fileno()], env=os.environ | paths)
    yield folder
    server.kill()
    server.wait()


def alive(pid):
    with suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE


def start(folder, cwd):
    """Return the proxy, the worker's pid, and what the worker reported."""
    read, write = os.pipe()
    proxy = subprocess.Popen(
        [*forkserver.python_in(folder), "-m", "probe", str(write)],
        env={"WORD": "ours", "PYTHONPATH": str(cwd)},
        cwd=cwd,
        pass_fds=[write],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    )
    pid, *found = os.read(read, 100).decode().split()
    for end in (read, write):
        os.close(end)
    return proxy, int(pid), found


@pytest.mark.parametrize("listening", [True, False])
def test_a_worker_gets_the_proxys_files_environment_and_working_directory(
    folder, tmp_path, listening
):
    proxy, _, found = start(folder if listening else tmp_path, tmp_path)
    assert found == [str(listening), "ours"]
    assert (proxy.communicate("hello\n")[0], proxy.returncode) == (f"hello {tmp_path}\n", 0)


def test_a_signal_reaches_the_worker_and_its_exit_code_comes_back(folder, tmp_path):
    proxy, _, _ = start(folder, tmp_path)
    proxy.terminate()
    assert proxy.wait() == 3


@pytest.mark.parametrize("killed", ["proxy", "supervisor", "worker"])
def test_killing_any_of_the_three_processes_ends_the_others(folder, tmp_path, killed):
    proxy, worker, _ = start(folder, tmp_path)
    pids = {"proxy": proxy.pid, "supervisor": psutil.Process(worker).ppid(), "worker": worker}
    os.kill(pids[killed], signal.SIGKILL)
    assert proxy.wait() == -signal.SIGKILL
    until(lambda: not alive(worker), seconds=30)
