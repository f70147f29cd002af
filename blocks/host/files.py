"""Atomic file writes, and checksums."""

import hashlib
import os
import shutil
from pathlib import Path
from uuid import uuid4


def link_or_copy(source: Path, target: Path) -> None:
    partial = _temporary_path(target)
    try:
        partial.hardlink_to(source.resolve())
    except OSError:
        shutil.copyfile(source, partial)
    partial.replace(target)
    partial.unlink(missing_ok=True)  # A rename is a no-op if both names link to one file.


def symlink(source: Path, target: Path) -> None:
    partial = _temporary_path(target)
    partial.symlink_to(source.absolute())
    partial.replace(target)


def write_atomically(path: Path, text: str, mode: int = 0o644) -> None:
    partial = _temporary_path(path)
    with open(partial, "w", encoding="utf-8", opener=lambda p, f: os.open(p, f, mode)) as file:
        file.write(text)
        file.flush()
        os.fsync(file.fileno())
    partial.replace(path)


def sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _temporary_path(path: Path) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    return path.with_name(f".{path.name}.{uuid4().hex}.partial")
