"""On a platform's PYTHONPATH, this pauses a flow inside a stage, so that a fault hits just there.

Each file in the home's `pause/` names a place. The first flow to reach it moves that file to
`paused`, with the place and its process id in it, and waits until the file is gone.
"""

import json
import os
import sys
import time
from contextlib import contextmanager
from pathlib import Path


def pause(place):
    home = Path(os.environ["PADDOCK_HOME"])
    marker = home / "pause" / place
    if marker.exists():
        marker.write_text(json.dumps({"place": place, "pid": os.getpid()}))
        marker.rename(home / "paused")
        while (home / "paused").exists():
            time.sleep(0.1)


if "paddock.local.forkserver" in sys.orig_argv:  # Every flow is a fork of that process.
    from services.runs.run import ActiveRun

    @contextmanager
    def stage(run, name, always=False, real=ActiveRun.stage):
        with real(run, name, always):
            pause(f"before {run.flow}: {name}")
            yield
            pause(f"after {run.flow}: {name}")

    ActiveRun.stage = stage
