"""Where artifacts are kept."""

import shutil
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Protocol

from prefect.blocks.core import Block
from pydantic import Field

from blocks.host.files import link_or_copy, write_atomically
from domain.deployment.artifact import MANIFEST, Manifest

CHUNK_BYTES = 2**20


class Store(Protocol):
    """An artifact exists only once its manifest does."""

    def mark_owner(self, installation: str) -> None:
        """Claim the store for this installation. Raises if another one owns it."""

    def put(self, key: str, file: Path) -> None: ...

    def recover(self, key: str, folder: Path, report: Callable[[str], None]) -> None:
        """Fetch the weight files that an interrupted build uploaded, if `folder` lacks them."""

    def commit(self, key: str, manifest: Manifest) -> None: ...

    def manifest(self, key: str) -> Manifest | None: ...

    def uri(self, key: str) -> str:
        """Where a replica reads the artifact from."""

    def local(self, uri: str, report: Callable[[str], None]) -> AbstractContextManager[Path]:
        """The artifact as a local folder, valid inside the `with` block."""

    def read(self, key: str, name: str) -> Iterator[bytes]:
        """One of the artifact's files in chunks, without a local copy."""

    def stored(self) -> set[str]:
        """Every key that has files, committed or not."""

    def remove(self, key: str) -> None: ...


class FolderStore(Block):
    """Keeps each artifact in a folder."""

    _block_type_name = "Paddock Folder Store"

    root: Path = Field(description="The folder that holds the artifacts.")

    def mark_owner(self, installation: str) -> None:
        """Not needed: the folder is inside the home, which only one platform can use."""

    def put(self, key: str, file: Path) -> None:
        link_or_copy(file, self.root / key / file.name)

    def recover(self, key: str, folder: Path, report: Callable[[str], None]) -> None:
        for file in (self.root / key).glob("*.safetensors"):
            if not (folder / file.name).exists():
                link_or_copy(file, folder / file.name)

    def commit(self, key: str, manifest: Manifest) -> None:
        write_atomically(self.root / key / MANIFEST, manifest.model_dump_json(indent=2))

    def manifest(self, key: str) -> Manifest | None:
        try:
            return Manifest.read((self.root / key / MANIFEST).read_bytes())
        except FileNotFoundError:
            return None

    def uri(self, key: str) -> str:
        return str(self.root / key)

    @contextmanager
    def local(self, uri: str, report: Callable[[str], None]) -> Iterator[Path]:
        yield Path(uri)

    def read(self, key: str, name: str) -> Iterator[bytes]:
        with (self.root / key / name).open("rb") as file:
            while chunk := file.read(CHUNK_BYTES):
                yield chunk

    def stored(self) -> set[str]:
        return {path.name for path in self.root.glob("*")}

    def remove(self, key: str) -> None:
        (self.root / key / MANIFEST).unlink(missing_ok=True)
        if (self.root / key).exists():
            shutil.rmtree(self.root / key)
