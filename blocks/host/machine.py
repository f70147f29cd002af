"""This machine's GPUs and memory, detected without importing torch."""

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

MODEL_MEMORY_FRACTION = 0.75  # The rest is for the platform, the classifier and the user.


@cache
def gpus() -> list[str]:
    """The visible GPUs, as values for `CUDA_VISIBLE_DEVICES`."""
    found = _nvidia_smi("uuid")
    chosen = os.getenv("CUDA_VISIBLE_DEVICES")
    if chosen is None or not found:
        return found
    return [name for name in chosen.replace(" ", "").split(",") if name not in ("", "-1")]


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


def slot_environment(number: int) -> dict[str, str]:
    """The variables that pin a process to its slot's GPU. Extra slots share GPUs."""
    return {"CUDA_VISIBLE_DEVICES": gpus()[number % len(gpus())]} if gpus() else {}


def hardware(slot: int | None) -> str:
    """The name of the slot's GPU, or of the CPU if there is no slot or no GPU."""
    if slot is not None and gpus():
        gpu = gpus()[slot % len(gpus())]
        names = _nvidia_smi("name", f"--id={gpu}")
        return names[0] if names else "a GPU"
    name = platform.processor() or platform.machine()
    with suppress(OSError):
        if model := re.search(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text()):
            name = model[1]
    return f"CPU ({name}, {len(os.sched_getaffinity(0))} threads)"


def _nvidia_smi(field: str, *options: str) -> list[str]:
    query = ["nvidia-smi", f"--query-gpu={field}", "--format=csv,noheader", *options]
    with suppress(OSError, subprocess.SubprocessError):
        return subprocess.check_output(query, text=True, timeout=30).splitlines()
    return []
