"""The blocks through which flows and the API reach the outside context."""

import shutil
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import quote

from pydantic import SecretStr

from blocks.host import machine
from blocks.host.extras import needing_cluster_extra
from blocks.host.secret_files import encryption_key
from blocks.hub import Hub
from blocks.ledger import Ledger
from blocks.ledger.records import Records
from blocks.replica_client import ReplicaClient
from blocks.runtime import ProcessRuntime, Runtime
from blocks.settings import Settings
from blocks.store import FolderStore, Store
from domain.deployment.gpu_slots import Capacity
from domain.deployment.resources import LOCAL_GPU_CLASS, Kind, ReplicaPlan, ReplicaSpec
from domain.keys import digest

BLOCK_NAME = "paddock"


@dataclass(frozen=True)
class Context:
    settings: Settings
    hub: Hub
    store: Store
    runtime: Runtime
    ledger: Ledger

    @classmethod
    def configured(cls, settings: Settings) -> "Context":
        """The blocks that the settings describe. This needs no Prefect server."""
        home = settings.home
        file = SecretStr(f"sqlite:///{quote(str(home / 'ledger.db'))}")
        secret = settings.encryption_key or encryption_key(home)
        return cls(
            settings,
            Hub(cache=home / "sources", endpoint=settings.hub_endpoint),
            _store(settings),
            _runtime(settings),
            Ledger(url=settings.database_url or file, encryption_key=secret),
        )

    @classmethod
    def load(cls) -> "Context":
        """The blocks as Prefect has them, but for their folders, which are this machine's."""

        def load(block: Any) -> Any:
            folders = {name: value for name, value in block if isinstance(value, Path)}
            return block.load(BLOCK_NAME).model_copy(update=folders)

        here = cls.configured(Settings.load())
        return cls(here.settings, *map(load, here.blocks))

    @property
    def blocks(self) -> tuple[Any, ...]:
        return self.hub, self.store, self.runtime, self.ledger

    def save(self) -> None:
        for block in self.blocks:
            block.save(BLOCK_NAME, overwrite=True)

    def build_folder(self, artifact: str) -> Path:
        """Where an artifact's files are made, before they go to the store."""
        return self.settings.home / "building" / artifact

    def remove_artifact(self, key: str) -> None:
        shutil.rmtree(self.build_folder(key), ignore_errors=True)
        self.store.remove(key)

    @property
    def records(self) -> Records:
        return self.ledger.records(self.settings.thresholds)

    @property
    def installation(self) -> str:
        """A name that tells this one from any other, and survives a restore."""
        return self.ledger.arena.pseudonym({"secret": "installation"})

    @property
    def on_cluster(self) -> bool:
        return self.settings.namespace is not None

    @property
    def slots(self) -> dict[str, int]:
        """How many each GPU class has."""
        return {name: capacity.slots for name, capacity in self.capacities.items()}

    @property
    def capacities(self) -> dict[str, Capacity]:
        settings = self.settings
        if self.on_cluster:
            return {name: Capacity(each.slots) for name, each in settings.gpu_classes.items()}
        return {LOCAL_GPU_CLASS: machine.capacity(settings.slots, settings.memory_gb)}

    @property
    def child_runtime(self) -> ProcessRuntime:
        """Runs private replicas, on a cluster too: there the GPU goes when the pod does."""
        return _processes(self.settings)

    def runtime_of(self, name: str) -> Runtime:
        return self.child_runtime if Kind.of(name) is Kind.PROFILE else self.runtime

    def replica_spec(self, serving: ReplicaPlan) -> ReplicaSpec:
        return ReplicaSpec(
            name=serving.key,
            gpu_class=serving.gpu_class,
            model_uri=serving.model and self.store.uri(serving.model),
            ranker_uri=serving.ranker and self.store.uri(serving.ranker),
            engine=self.settings.engine,
            memory=serving.memory,
            key_digest=digest(self._replica_key),
        )

    def start_replica(self, spec: ReplicaSpec, slot: int, report: Callable[[str], None]) -> bool:
        """Says whether it had to. KServe fetches the artifacts itself; a process needs folders."""
        runtime = self.runtime_of(spec.name)
        with ExitStack() as held:
            if isinstance(runtime, ProcessRuntime) and not runtime.address(spec.name):
                for role, uri in spec.uris.items():
                    folder = held.enter_context(self.store.local(uri, report))
                    spec = spec.model_copy(update={f"{role}_uri": str(folder)})
            return runtime.start(spec, slot)

    def replica(self, name: str) -> ReplicaClient | None:
        """A client for the replica, if it runs."""
        address, timeout = self.runtime_of(name).address(name), self.settings.request_timeout
        return ReplicaClient(address, name, timeout, self._replica_key) if address else None

    @property
    def _replica_key(self) -> str:
        return self.ledger.arena.pseudonym({"secret": "replicas"})


def _store(settings: Settings) -> Store:
    if settings.s3_bucket is None:
        return FolderStore(root=settings.home / "artifacts")
    with needing_cluster_extra():
        from blocks.s3 import S3Store

    return S3Store(
        bucket=settings.s3_bucket,
        prefix=settings.s3_prefix,
        endpoint=settings.s3_endpoint,
        region=settings.s3_region,
        checksums=settings.s3_checksums,
        cache=settings.home / "models",
        cache_gb=settings.model_cache_gb,
    )


def _runtime(settings: Settings) -> Runtime:
    if settings.namespace is None:
        return _processes(settings)
    with needing_cluster_extra():
        from blocks.kubernetes.kserve import KServeRuntime

    return KServeRuntime(
        namespace=settings.namespace,
        image=str(settings.image),
        gpu_classes=settings.gpu_classes,
        start_timeout=settings.replica_start_timeout,
    )


def _processes(settings: Settings) -> ProcessRuntime:
    return ProcessRuntime(folder=settings.home / "replicas")
