"""The things that submissions share, each named by a key of its content."""

from enum import StrEnum
from typing import Literal

from domain.chat.params import GenerationParams
from domain.errors import Interrupted, PaddockError
from domain.ids import content_key
from domain.values import Value

# Raise these when a change would give another result, so that nothing stale is reused.
QUANTIZER_VERSION = 1
ENGINE_VERSION = 1

LOCAL_GPU_CLASS = "local"  # whatever one machine has
CANNOT_LOAD = "Cannot load the model: "  # how a replica's last line starts, if it gives up

Quantization = Literal["s0", "q4", "none"]
EngineName = Literal["builtin", "vllm"]


class Kind(StrEnum):
    """In the order of deletion: a thing goes before whatever it reads."""

    REPLICA = "replica"
    PROFILE = "profile"
    ARTIFACT = "artifact"
    SOURCE = "source"

    @classmethod
    def of(cls, key: str) -> "Kind":
        return cls(key.partition("-")[0])

    @classmethod
    def order(cls, key: str) -> int:
        return list(cls).index(cls.of(key))


class State(StrEnum):
    WANTED = "wanted"
    READY = "ready"
    FAILED = "failed"
    DELETING = "deleting"


class ReplicaPlan(Value):
    """What one replica holds: the artifacts of a model, of a ranker, or of both."""

    model: str | None
    gpu_class: str
    ranker: str | None
    memory: float = 0  # bytes, on a CPU

    @property
    def key(self) -> str:
        return content_key(Kind.REPLICA, self.model, self.gpu_class, self.ranker)


class ReplicaSpec(Value):
    """All that a runtime needs to start a replica."""

    name: str
    gpu_class: str
    model_uri: str | None
    ranker_uri: str | None = None
    engine: EngineName = "builtin"
    memory: float = 0
    key_digest: str | None = None  # Pod specs and command lines are no place for the key itself.
    private: bool = False  # a child of the process that starts it, which ends with it

    @property
    def uris(self) -> dict[str, str]:
        both = {"model": self.model_uri, "ranker": self.ranker_uri}
        return {role: uri for role, uri in both.items() if uri}

    @property
    def arguments(self) -> list[str]:
        """Those of the replica server that are the same in every runtime."""
        guard = ["--key-digest", self.key_digest] if self.key_digest else []
        return ["--name", self.name, "--engine", self.engine, *guard]


class Problem(Value):
    """Why a replica, or a flow's pod, does not run."""

    cause: str
    remedy: str
    permanent: bool = True  # If not, waiting may help.
    killed: bool = False  # If so, another start may.

    def as_error(self, otherwise: type[PaddockError]) -> PaddockError:
        return (Interrupted if self.killed else otherwise)(self.cause, self.remedy)

    @classmethod
    def ended(cls, output: str, what: str = "The replica") -> "Problem":
        said = output.strip().rpartition("\n")[2]
        return cls(
            cause=f"{what} ended. " + (f"Its last words: {said}" if said else "It said nothing."),
            remedy="If they name no cause, it most likely ran out of memory: try a smaller model.",
            killed=not said.startswith(CANNOT_LOAD),
        )


def artifact_key(source_key: str, profile: Quantization | Literal["ranker"]) -> str:
    return content_key(Kind.ARTIFACT, source_key, profile, QUANTIZER_VERSION)


def profile_key(
    replica: str, hardware: str, params: GenerationParams, engine: EngineName = "builtin"
) -> str:
    version = ENGINE_VERSION if engine == "builtin" else [engine, ENGINE_VERSION]
    return content_key(Kind.PROFILE, replica, hardware, params.shape, version)
