"""The things that submissions share, each named by a key of its content."""

from enum import StrEnum
from typing import Literal

from domain.ids import content_key
from domain.params import GenerationParams
from domain.values import Value

# Raise these when a change would give another result, so that nothing stale is reused.
QUANTIZER_VERSION = 1
ENGINE_VERSION = 1

REPLICA_LOADED = "Loaded in"  # how a replica's output says that its start succeeded

Quantization = Literal["s0", "q4", "none"]


class Kind(StrEnum):
    """In the order of deletion: a thing goes before whatever it reads."""

    REPLICA = "replica"
    PROFILE = "profile"
    ARTIFACT = "artifact"
    SOURCE = "source"

    @classmethod
    def of(cls, key: str) -> "Kind":
        return cls(key.partition("-")[0])


class State(StrEnum):
    WANTED = "wanted"
    READY = "ready"
    FAILED = "failed"
    DELETING = "deleting"


class ReplicaSpec(Value):
    """All that a runtime needs to start a replica."""

    name: str
    model_uri: str
    ranker_uri: str | None = None
    private: bool = False  # ends with the process that started it


def artifact_key(source_key: str, profile: Quantization | Literal["ranker"]) -> str:
    return content_key(Kind.ARTIFACT, source_key, profile, QUANTIZER_VERSION)


def replica_key(artifact: str, gpu_class: str, ranker: str | None) -> str:
    return content_key(Kind.REPLICA, artifact, gpu_class, ranker)


def profile_key(replica: str, hardware: str, params: GenerationParams) -> str:
    return content_key(Kind.PROFILE, replica, hardware, params.shape, ENGINE_VERSION)
