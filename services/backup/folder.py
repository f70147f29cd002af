"""A backup's folder, which is complete once it has its marker file."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from pathlib import Path

from pydantic import ValidationError

from blocks.host.files import write_atomically
from domain.errors import Conflict, InvalidInput, StorageError
from domain.values import Value

MARKER = "paddock-backup.json"
VERSION = 1


class _Versioned(Value):
    format_version: int


class Marker(_Versioned):
    finished: datetime
    files: dict[str, int]  # path: bytes


@contextmanager
def writing_backup(folder: Path) -> Iterator[Path]:
    """Yield a scratch folder on the same disk. If the block fails, nothing is left behind."""
    existed = folder.exists()
    if existed and (not folder.is_dir() or any(folder.iterdir())):
        raise Conflict(f"{folder} is not an empty folder.", "Name a new one.")
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    scratch = folder / ".unfinished"
    scratch.mkdir()  # A second backup into the same folder fails here.
    try:
        folder.chmod(0o700)
        yield scratch
        shutil.rmtree(scratch)
        _write_marker(folder)
    except BaseException:
        with suppress(OSError):
            _empty(folder)
            if not existed:
                folder.rmdir()
        raise


def require_complete(folder: Path) -> None:
    for name, size in _marker(folder).files.items():
        if not (folder / name).is_file() or (folder / name).stat().st_size != size:
            raise StorageError(
                f"The backup is damaged: {folder / name} is missing, or has changed in size.",
                "Copy the whole folder again, or use another backup.",
            )


def _marker(folder: Path) -> Marker:
    if not folder.is_dir():
        raise InvalidInput(f"{folder} is not a folder.", "Check the path.")
    try:
        content = (folder / MARKER).read_bytes()
        if (version := _Versioned.model_validate_json(content).format_version) > VERSION:
            raise StorageError(
                f"The backup has format version {version}, which is newer than this Paddock.",
                "Upgrade Paddock.",
            )
        return Marker.model_validate_json(content)
    except (FileNotFoundError, ValidationError):
        raise InvalidInput(
            f"{folder} is not a finished backup: it has no valid {MARKER}.",
            "Name a folder that `paddock backup` completed.",
        ) from None


def _write_marker(folder: Path) -> None:
    paths = sorted(folder.rglob("*"))
    for path in (
        *paths,
        folder,
    ):  # Flush the files first, or after a power cut the marker could exist without them.
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
    files = {str(p.relative_to(folder)): p.stat().st_size for p in paths if p.is_file()}
    marker = Marker(format_version=VERSION, finished=datetime.now(UTC), files=files)
    write_atomically(folder / MARKER, marker.model_dump_json(indent=2))


def _empty(folder: Path) -> None:
    for path in folder.iterdir():
        if path.is_dir():
            shutil.rmtree(path)
        else:
            path.unlink()
