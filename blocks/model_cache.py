"""An LRU cache of downloaded models on disk."""

import fcntl
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock

_PARTIAL = ".partial"


@contextmanager
def pinned(folder: Path, operation: int = fcntl.LOCK_SH) -> Iterator[int]:
    """Protect a folder from eviction. A child that inherits the descriptor pins it until exit."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, operation)
        yield descriptor
    finally:
        os.close(descriptor)


class ModelCache:
    """Models in use are never evicted, even if the cache then exceeds its limit in bytes."""

    def __init__(self, folder: Path, limit: int) -> None:
        self._folder = folder
        self._limit = limit

    @contextmanager
    def hold(self, key: str, size: int, download: Callable[[Path], None]) -> Iterator[Path]:
        model = self._folder / key
        with self._lock() as lock:
            if not model.exists():
                self._make_room(size)
                with self._scratch() as scratch:
                    download(scratch)
                    scratch.rename(model)
            os.utime(model)
            with pinned(model):
                lock.release()
                yield model

    def remove(self, key: str) -> None:
        if (self._folder / key).exists():
            with self._lock():
                self._discard(self._folder / key)

    def _lock(self) -> FileLock:
        self._folder.mkdir(parents=True, exist_ok=True)
        return FileLock(self._folder.with_suffix(".lock"))

    @contextmanager
    def _scratch(self) -> Iterator[Path]:
        """A staging folder, so that a killed process never leaves a partial model."""
        scratch = self._folder / _PARTIAL
        shutil.rmtree(scratch, ignore_errors=True)
        scratch.mkdir()
        try:
            yield scratch
        finally:
            shutil.rmtree(scratch, ignore_errors=True)

    def _discard(self, model: Path) -> None:
        with self._scratch() as scratch, suppress(FileNotFoundError):
            model.rename(scratch / model.name)

    def _make_room(self, size: int) -> None:
        models = sorted(self._folder.glob("[!.]*"), key=lambda model: model.stat().st_mtime)
        sizes = {model: _size(model) for model in models}
        for model in models:
            if sum(sizes.values()) + size <= self._limit:
                return
            with suppress(BlockingIOError), pinned(model, fcntl.LOCK_EX | fcntl.LOCK_NB):
                self._discard(model)
                del sizes[model]


def _size(model: Path) -> int:
    return sum(file.stat().st_size for file in model.iterdir())
