"""Picks the compute device and dtype, and manages memory.

`python -m gpu.device` fails, with the cause and the remedy as its output, if `device()` does.
"""

import ctypes
import os
import platform
import subprocess
import sys
import warnings
from functools import cache

import psutil
import torch

from domain.deployment import nvidia
from domain.errors import explain, first_line


def device(on_cpu: bool = False) -> torch.device:
    """The GPU if there is one. One that torch cannot use is an error, not a reason for the CPU."""
    return torch.device("cuda" if not on_cpu and _has_gpu() else "cpu")


@cache
def _has_gpu() -> bool:
    """Creates no CUDA context, and so takes no GPU memory."""
    gpus = nvidia.visible_gpus(os.environ, subprocess.run)
    with warnings.catch_warnings(record=True) as warned:  # torch gives its reason as a warning.
        warnings.simplefilter("always")
        available = torch.cuda.is_available()
    if available:
        for gpu in gpus:
            nvidia.check_kernels(gpu, torch.cuda.get_arch_list())
        return True
    if gpus:
        reason = first_line(Warning(warned[0].message)) if warned else "CUDA finds no device."
        raise nvidia.why_unusable(gpus[0], torch.__version__, torch.version.cuda, reason)
    nvidia.check_none_assigned(os.environ)
    return False


def use_gpu(index: int) -> None:
    """Make `device()` mean this one of the visible GPUs, in this thread."""
    torch.cuda.set_device(index)


def compute_dtype(target: torch.device) -> torch.dtype:
    return torch.bfloat16 if target.type == "cuda" else torch.float32


def total_memory(target: torch.device) -> int:
    if target.type == "cuda":
        return int(torch.cuda.get_device_properties(target).total_memory)
    return psutil.virtual_memory().total


def release_freed_memory() -> None:
    """Return freed memory to the system, or usage would grow with each layer that is unloaded."""
    if torch.cuda.is_initialized():
        torch.cuda.empty_cache()
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


if __name__ == "__main__":
    try:
        device()
    except Exception as raised:
        error = explain(raised)
        print(error.cause, error.remedy, sep="\n")
        sys.exit(1)
