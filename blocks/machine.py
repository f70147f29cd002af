"""What this machine can hold, found out without loading torch."""

import os
import subprocess
from functools import cache

import psutil

BYTES_A_SLOT = 4e9  # without a GPU


@cache
def gpus() -> list[str]:
    """Each as `CUDA_VISIBLE_DEVICES` names it."""
    try:
        query = ["nvidia-smi", "--query-gpu=uuid", "--format=csv,noheader"]
        found = subprocess.run(query, capture_output=True, text=True, check=True, timeout=30)
    except (OSError, subprocess.SubprocessError):
        return []
    chosen = os.getenv("CUDA_VISIBLE_DEVICES")
    if chosen is None:
        return found.stdout.split()
    return [name for name in chosen.replace(" ", "").split(",") if name not in ("", "-1")]


def slot_count() -> int:
    return len(gpus()) or max(1, int(psutil.virtual_memory().total // BYTES_A_SLOT))


def slot_environment(number: int) -> dict[str, str]:
    """The variables that hold a process to its slot's GPU. More slots than GPUs share them."""
    return {"CUDA_VISIBLE_DEVICES": gpus()[number % len(gpus())]} if gpus() else {}
