"""What this machine can hold, found out without loading torch."""

import os
import platform
import re
import subprocess
from contextlib import suppress
from functools import cache
from pathlib import Path

import psutil

from domain.deployment.artifact import PROCESS_BYTES
from domain.deployment.gpu_slots import Capacity

MODELS_SHARE = 0.75  # of the memory. The rest is for the platform, the classifier and the user.


@cache
def gpus() -> list[str]:
    """Each as `CUDA_VISIBLE_DEVICES` names it."""
    found, chosen = _ask_driver("uuid"), os.getenv("CUDA_VISIBLE_DEVICES")
    if chosen is None or not found:
        return found
    return [name for name in chosen.replace(" ", "").split(",") if name not in ("", "-1")]


@cache
def memory() -> int:
    """Within a container, its limit."""
    total = psutil.virtual_memory().total
    with suppress(OSError, ValueError):  # It says "max" if there is none.
        return min(total, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return total


def capacity(slots: int | None, memory_gb: float | None) -> Capacity:
    """A slot for each GPU. Without one, memory is the limit. The settings override either."""
    if gpus():
        return Capacity(slots or len(gpus()))
    shared = memory_gb * 1e9 if memory_gb else MODELS_SHARE * memory()
    return Capacity(slots or max(1, int(shared // PROCESS_BYTES)), shared)


def slot_environment(number: int) -> dict[str, str]:
    """The variables that hold a process to its slot's GPU. More slots than GPUs share them."""
    return {"CUDA_VISIBLE_DEVICES": gpus()[number % len(gpus())]} if gpus() else {}


def hardware(slot: int | None) -> str:
    """The name of a slot's GPU, or with None, of the CPU."""
    if slot is not None and gpus():
        return next(iter(_ask_driver("name", f"--id={gpus()[slot % len(gpus())]}")), "a GPU")
    name = platform.processor() or platform.machine()
    with suppress(OSError):
        if model := re.search(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text()):
            name = model[1]
    return f"CPU ({name}, {len(os.sched_getaffinity(0))} threads)"


def _ask_driver(field: str, *options: str) -> list[str]:
    query = ["nvidia-smi", f"--query-gpu={field}", "--format=csv,noheader", *options]
    with suppress(OSError, subprocess.SubprocessError):
        return subprocess.check_output(query, text=True, timeout=30).splitlines()
    return []
