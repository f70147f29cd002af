"""Checks an artifact that KServe has downloaded."""

import hashlib
from pathlib import Path

from domain.deployment.artifact import MANIFEST, Manifest
from domain.errors import StorageError


def verify_checksums(folder: Path) -> None:
    """An empty file may be missing: KServe skips those, and mounts the folder read-only."""
    manifest = Manifest.read((folder / MANIFEST).read_bytes())
    for name, checksum in manifest.sha256.items():
        if manifest.files.get(name) == 0:
            continue
        with (folder / name).open("rb") as file:
            if hashlib.file_digest(file, "sha256").hexdigest() != checksum:
                raise StorageError(
                    f"{name} does not match its checksum.", "Tear down and resubmit."
                )
