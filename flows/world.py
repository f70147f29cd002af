"""The blocks through which flows and the API reach the outside world."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar, cast
from urllib.parse import quote

from prefect.blocks.core import Block
from pydantic import SecretStr

from blocks import machine
from blocks.hub import Hub
from blocks.ledger import Ledger
from blocks.replica_client import ReplicaClient
from blocks.runtime import ProcessRuntime
from blocks.secret_files import encryption_key
from blocks.settings import Settings
from blocks.store import FolderStore
from domain.resources import ReplicaSpec, Serving

BLOCK_NAME = "paddock"

B = TypeVar("B", bound=Block)


@dataclass(frozen=True)
class World:
    settings: Settings
    hub: Hub
    store: FolderStore
    runtime: ProcessRuntime
    ledger: Ledger

    @classmethod
    def configured(cls, settings: Settings) -> "World":
        """The blocks that the settings describe. This needs no Prefect server."""
        home = settings.home
        return cls(
            settings,
            Hub(cache=home / "sources", endpoint=settings.hub_endpoint),
            FolderStore(root=home / "artifacts"),
            ProcessRuntime(folder=home / "replicas"),
            Ledger(
                url=SecretStr(f"sqlite:///{quote(str(home / 'ledger.db'))}"),
                encryption_key=encryption_key(home),
            ),
        )

    @classmethod
    def load(cls) -> "World":
        """The blocks as Prefect has them."""
        blocks = _load(Hub), _load(FolderStore), _load(ProcessRuntime), _load(Ledger)
        return cls(Settings.load(), *blocks)

    def save(self) -> None:
        blocks: tuple[Any, ...] = (self.hub, self.store, self.runtime, self.ledger)
        for block in blocks:
            block.save(BLOCK_NAME, overwrite=True)

    def workshop(self, artifact: str) -> Path:
        """Where an artifact's files are made, before they go to the store."""
        return self.settings.home / "building" / artifact

    @property
    def slot_count(self) -> int:
        return self.settings.slots or machine.slot_count()

    def replica_spec(self, serving: Serving) -> ReplicaSpec:
        return ReplicaSpec(
            name=serving.key,
            gpu_class=serving.gpu_class,
            model_uri=serving.model and self.store.uri(serving.model),
            ranker_uri=serving.ranker and self.store.uri(serving.ranker),
        )

    def replica(self, name: str) -> ReplicaClient | None:
        """A client for the replica, if it runs."""
        address = self.runtime.address(name)
        return ReplicaClient(address, name, self.settings.request_timeout) if address else None


def _load(kind: type[B]) -> B:
    return cast(B, kind.load(BLOCK_NAME))
