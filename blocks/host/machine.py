"""This machine's GPUs and memory, detected without importing torch."""

import os
import platform
import re
import subprocess
from contextlib import suppress
from functools import cache
from pathlib import Path

import psutil

from domain.deployment import nvidia
from domain.deployment.artifact import PROCESS_BYTES
from domain.deployment.gpu_slots import Capacity

MODEL_MEMORY_FRACTION = 0.75  # The rest is for the platform, the classifier and the user.


@cache
def visible_gpus() -> list[nvidia.Gpu]:
    """Raises an error if a driver is installed but does not work."""
    return nvidia.visible_gpus(os.environ, subprocess.run)


def gpus() -> list[str]:
    """The visible GPUs, as values for `CUDA_VISIBLE_DEVICES`."""
    return [gpu.id for gpu in visible_gpus()]


@cache
def memory() -> int:
    """Total memory in bytes, or the container's limit if that is lower."""
    total = psutil.virtual_memory().total
    with suppress(OSError, ValueError):  # The file contains "max" if there is no limit.
        return min(total, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return total


def capacity(slots: int | None, memory_gb: float | None) -> Capacity:
    """One slot per GPU, or without a GPU as many as fit in memory. Settings override both."""
    if gpus():
        return Capacity(slots or len(gpus()))
    budget = memory_gb * 1e9 if memory_gb else MODEL_MEMORY_FRACTION * memory()
    return Capacity(slots or max(1, int(budget // PROCESS_BYTES)), budget)


def gpu_index(slot: int) -> int:
    """The position of the slot's GPU among the visible ones. Extra slots share GPUs."""
    return slot % len(gpus())


def slot_environment(number: int) -> dict[str, str]:
    """The variables that pin a process to its slot's GPU."""
    return {"CUDA_VISIBLE_DEVICES": gpus()[gpu_index(number)]} if gpus() else {}


def hardware(slot: int | None) -> str:
    """The name of the slot's GPU, or of the CPU if there is no slot or no GPU."""
    if slot is not None and gpus():
        return visible_gpus()[gpu_index(slot)].name
    name = platform.processor() or platform.machine()
    with suppress(OSError):
        if model := re.search(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text()):
            name = model[1]
    return f"CPU ({name}, {len(os.sched_getaffinity(0))} threads)"
