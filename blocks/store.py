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


class Store(Protocol):
    """An artifact exists only once its manifest does."""

    def mark_owner(self, installation: str) -> None:
        """Mark the place as this installation's. Raises if it is another's."""

    def put(self, key: str, file: Path) -> None: ...

    def recover(self, key: str, folder: Path, report: Callable[[str], None]) -> None:
        """Fetch the weight files that an interrupted build has put, unless the folder has them."""

    def commit(self, key: str, manifest: Manifest) -> None: ...

    def manifest(self, key: str) -> Manifest | None: ...

    def uri(self, key: str) -> str:
        """Where a replica reads the artifact from."""

    def local(self, uri: str, report: Callable[[str], None]) -> AbstractContextManager[Path]:
        """The artifact as a folder on this machine, which stays for the length of the block."""

    def stored(self) -> set[str]:
        """Every key that takes up room, finished or not."""

    def remove(self, key: str) -> None: ...


class FolderStore(Block):
    """Keeps each artifact in a folder."""

    _block_type_name = "Paddock Folder Store"

    root: Path = Field(description="The folder that holds the artifacts.")

    def mark_owner(self, installation: str) -> None:
        """The folder lies in the home, which only one platform can run in."""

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

    def stored(self) -> set[str]:
        return {path.name for path in self.root.glob("*")}

    def remove(self, key: str) -> None:
        (self.root / key / MANIFEST).unlink(missing_ok=True)
        if (self.root / key).exists():
            shutil.rmtree(self.root / key)
