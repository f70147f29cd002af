"""Where artifacts are kept."""

import shutil
from pathlib import Path

from prefect.blocks.core import Block
from pydantic import Field

from blocks.files import link_or_copy, write_whole
from domain.artifact import MANIFEST, Manifest


class FolderStore(Block):
    """Keeps each artifact in a folder. One exists only once its manifest does."""

    _block_type_name = "Paddock Folder Store"

    root: Path = Field(description="The folder that holds the artifacts.")

    def put(self, key: str, file: Path) -> None:
        link_or_copy(file, self.root / key / file.name)

    def commit(self, key: str, manifest: Manifest) -> None:
        write_whole(self.root / key / MANIFEST, manifest.model_dump_json(indent=2))

    def manifest(self, key: str) -> Manifest | None:
        try:
            return Manifest.read((self.root / key / MANIFEST).read_bytes())
        except FileNotFoundError:
            return None

    def uri(self, key: str) -> str:
        """Where a replica reads the artifact from."""
        return str(self.root / key)

    def remove(self, key: str) -> None:
        (self.root / key / MANIFEST).unlink(missing_ok=True)
        if (self.root / key).exists():
            shutil.rmtree(self.root / key)
