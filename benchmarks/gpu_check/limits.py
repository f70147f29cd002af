"""The check's limits of time, disk and GPU memory."""

import shutil
import time
from collections.abc import Sequence
from pathlib import Path

import psutil

from blocks.host import machine
from domain.deployment.artifact import ModelFacts
from domain.deployment.resources import Quantization

SPARE_DISK = 2e9  # bytes, for logs and vLLM's compile cache
SPARE_MEMORY = 16e9  # bytes that a folder in memory leaves to the quantizer and the replica


class Skipped(Exception):
    """The machine cannot hold this work, or there is no time left for it."""


class Deadline:
    def __init__(self, seconds: float) -> None:
        self.seconds = seconds
        self._began = time.monotonic()

    @property
    def elapsed(self) -> float:
        return time.monotonic() - self._began

    @property
    def left(self) -> float:
        return max(0, self.seconds - self.elapsed)

    def check(self, _detail: str = "") -> None:
        if not self.left:
            raise self.passed()

    def passed(self) -> Skipped:
        return Skipped(f"The {self.seconds:g} s are up. Raise --seconds, or choose fewer cases.")


def check_card_holds(facts: ModelFacts, quantization: Quantization, card_bytes: float) -> None:
    needed = facts.gpu_bytes(quantization)
    if needed > card_bytes:
        raise Skipped(
            f"It needs {needed / 1e9:.3g} GB with its KV cache, and the card has "
            f"{card_bytes / 1e9:.3g} GB. Try a smaller format with --quantizations."
        )


def place(sizes: Sequence[float], folders: Sequence[Path]) -> list[Path]:
    """For each size in turn, the first folder that still has room for it."""
    free = {folder: room(folder) for folder in folders}
    listed = ", ".join(f"{max(0, room(each)) / 1e9:.3g} GB in {each.parent}" for each in folders)
    chosen = []
    for size in sizes:
        folder = next((each for each in folders if free[each] >= size), None)
        if folder is None:
            needed = " and ".join(f"{each / 1e9:.3g} GB" for each in sizes)
            raise Skipped(
                f"It needs {needed} of space, and there is room for {listed}. "
                "Name a larger folder with --scratch."
            )
        for other in folders:
            if _medium(other) == _medium(folder):
                free[other] -= size
        chosen.append(folder)
    return chosen


def room(folder: Path) -> float:
    free = shutil.disk_usage(folder).free
    if _medium(folder) == "memory":  # Its files count against a container's limit too.
        return min(free, min(psutil.virtual_memory().available, machine.memory()) - SPARE_MEMORY)
    return free - SPARE_DISK


def _medium(folder: Path) -> int | str:
    """Folders on the same medium take each other's room."""
    mounts = [m for m in psutil.disk_partitions(all=True) if folder.is_relative_to(m.mountpoint)]
    is_tmpfs = max(mounts, key=lambda mount: len(mount.mountpoint)).fstype == "tmpfs"
    return "memory" if is_tmpfs else folder.stat().st_dev
