import shutil
import subprocess
import sys
import time
from contextlib import suppress

import psutil
import pytest

from blocks.host.processes import Entry, ProcessTable

pytestmark = pytest.mark.timeout(60)

# Starts a child in a session of its own. Both ignore SIGTERM.
STUBBORN = """
import signal, subprocess, sys, time
signal.signal(signal.SIGTERM, signal.SIG_IGN)
sleeper = [sys.executable, "-c", "import time; time.sleep(120)"]
print(subprocess.Popen(sleeper, start_new_session=True).pid)
time.sleep(120)
"""


@pytest.fixture
def table(tmp_path):
    table = ProcessTable(tmp_path / "run")
    yield table
    for name in table.names():
        table.stop(name, grace=0)


@pytest.fixture
def family(table, tmp_path):
    (tmp_path / "stubborn.py").write_text(STUBBORN)
    table.start("job", ["stubborn"], {"PYTHONPATH": str(tmp_path)})
    child = int(first_line(table, "job"))
    return psutil.Process(table.running("job").pid), psutil.Process(child)


def first_line(table, name):
    while not table.output(name):
        time.sleep(0.01)
    return table.output(name)[0]


def alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def test_any_table_on_the_folder_stops_a_process_and_its_descendants(family, table, tmp_path):
    assert all(map(alive, family))
    ProcessTable(tmp_path / "run").stop("job", grace=0.1)
    assert not any(map(alive, family))
    assert table.names() == []


def test_the_orphans_of_a_dead_process_are_stopped_too(family, table):
    parent, orphan = family
    parent.kill()
    while alive(parent):
        time.sleep(0.01)
    assert table.running("job") is None
    assert alive(orphan)
    table.stop("job", grace=0)
    assert not alive(orphan)


def test_an_unrelated_process_with_a_recycled_pid_is_left_alone(table, tmp_path):
    with subprocess.Popen([sys.executable, "-c", "input()"], stdin=subprocess.PIPE) as unrelated:
        (tmp_path / "run").mkdir()
        entry = Entry(pid=unrelated.pid, mark="of a process long gone")
        (tmp_path / "run" / "job.json").write_text(entry.model_dump_json())
        assert table.running("job") is None
        table.stop("job", grace=0)
        unrelated.communicate(b"\n")
    assert unrelated.returncode == 0


def test_a_copy_of_the_folder_leaves_the_originals_processes_alone(family, tmp_path):
    ProcessTable(shutil.copytree(tmp_path / "run", tmp_path / "copy")).stop("job", grace=0)
    assert all(map(alive, family))


def test_a_file_in_the_working_directory_shadows_no_module(table, tmp_path):
    (tmp_path / "run").mkdir()
    (tmp_path / "run" / "this.py").write_text("print('shadowed')")
    table.start("job", ["this"], {})
    assert first_line(table, "job").startswith("The Zen of Python")
