"""On a platform's PYTHONPATH, this holds a flow inside a stage, so that a fault hits just there.

The file `pause` in the home names the place. The first flow to come by renames it to `paused`,
writes its process id into it, and waits until it is gone.
"""

import os
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path


def pause(place):
    home = Path(os.environ["PADDOCK_HOME"])
    with suppress(FileNotFoundError):
        if (home / "pause").read_text() == place:
            (home / "pause").write_text(str(os.getpid()))
            (home / "pause").rename(home / "paused")
            while (home / "paused").exists():
                time.sleep(0.1)


if "paddock.local.forkserver" in sys.orig_argv:  # Every flow is a fork of that process.
    from services.runs.run import Job

    @contextmanager
    def stage(job, name, always=False, real=Job.stage):
        with real(job, name, always):
            pause(f"before {job.flow}: {name}")
            yield
            pause(f"after {job.flow}: {name}")

    Job.stage = stage
