"""Picks the compute device and dtype, and manages memory."""

import ctypes
import platform

import psutil
import torch


def device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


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
