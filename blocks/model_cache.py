"""Downloaded models, of which the least recently used make room for new ones."""

import fcntl
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock

_PARTIAL = ".partial"


@contextmanager
def pinned(folder: Path, how: int = fcntl.LOCK_SH) -> Iterator[int]:
    """Keep a folder from eviction. A process that inherits the descriptor keeps it for life."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, how)
        yield descriptor
    finally:
        os.close(descriptor)


class ModelCache:
    """It exceeds its limit only by models that are in use."""

    def __init__(self, folder: Path, limit: int) -> None:
        self._folder, self._limit = folder, limit

    @contextmanager
    def hold(self, key: str, size: int, download: Callable[[Path], None]) -> Iterator[Path]:
        model = self._folder / key
        with self._turn() as turn:
            if not model.exists():
                self._make_room(size)
                with self._scratch() as scratch:
                    download(scratch)
                    scratch.rename(model)
            os.utime(model)
            with pinned(model):
                turn.release()
                yield model

    def remove(self, key: str) -> None:
        if (self._folder / key).exists():
            with self._turn():
                self._discard(self._folder / key)

    def _turn(self) -> FileLock:
        self._folder.mkdir(parents=True, exist_ok=True)
        return FileLock(self._folder.with_suffix(".lock"))

    @contextmanager
    def _scratch(self) -> Iterator[Path]:
        """A model's folder is whole or absent, whenever a process is killed."""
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
        sizes = {model: sum(file.stat().st_size for file in model.iterdir()) for model in models}
        for model in models:
            if sum(sizes.values()) + size <= self._limit:
                return
            with suppress(BlockingIOError), pinned(model, fcntl.LOCK_EX | fcntl.LOCK_NB):
                self._discard(model)
                del sizes[model]
