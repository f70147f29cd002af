"""A submission as the ledger holds it."""

from datetime import datetime
from enum import StrEnum
from typing import Literal

from domain.artifact import Fidelity, ModelFacts
from domain.conversation import Conversation, ReplicaRequest
from domain.errors import Conflict, InvalidInput
from domain.formatter import PRESETS, Formatter, Preset
from domain.friendliness import Score
from domain.latency import Profile, StressCheck
from domain.lifecycle import Failure, Status
from domain.resources import Quantization, artifact_key, replica_key
from domain.source import Source
from domain.spec import Spec
from domain.values import Value


class Developer(Value):
    uid: str
    admin: bool = False


ADMIN = Developer(uid="admin", admin=True)


class Part(Value):
    """A model that a submission needs: its language model, or its ranker."""

    source: Source
    facts: ModelFacts
    profile: Quantization | Literal["ranker"]

    @property
    def artifact(self) -> str:
        return artifact_key(self.source.key, self.profile)

    def formatter(self, choice: Formatter | Preset) -> Formatter:
        if isinstance(choice, Formatter):
            return choice
        if formatter := PRESETS.get(choice, self.facts.chat_formatter):
            return formatter
        raise InvalidInput(
            f"{self.source.repo} has no chat template that a formatter can be derived from.",
            "Choose another preset, or write the templates out.",
        )


class Plan(Value):
    """What inspection pinned. A redeploy follows the same plan."""

    model: Part
    ranker: Part | None
    gpu_class: str
    formatter: Formatter
    reward_formatter: Formatter

    @property
    def replica(self) -> str:
        ranker = self.ranker.artifact if self.ranker else None
        return replica_key(self.model.artifact, self.gpu_class, ranker)


class Submission(Value):
    id: str
    developer: Developer
    timestamp: datetime
    spec: Spec
    status: Status
    attempt: int  # counts deployments, so that a late run of an earlier one changes nothing
    revision: str | None = None
    plan: Plan | None = None
    fidelity: Fidelity | None = None
    stress_check: StressCheck | None = None
    profile: Profile | None = None
    score: Score | None = None
    failure: Failure | None = None

    @property
    def planned(self) -> Plan:
        if self.plan is None:
            raise Conflict(f"{self.id} has not passed inspection.")
        return self.plan

    def request(self, conversation: Conversation, seed: int | None = None) -> ReplicaRequest:
        return ReplicaRequest(
            conversation=conversation,
            params=self.spec.generation_params,
            formatter=self.planned.formatter,
            reward_formatter=self.planned.reward_formatter,
            seed=seed,
        )


class Outcome(StrEnum):
    QUEUED = "queued"
    RUNNING = "running"
    COMPLETED = "completed"
    FAILED = "failed"
    CANCELLED = "cancelled"

    @property
    def open(self) -> bool:
        return self in (Outcome.QUEUED, Outcome.RUNNING)


class Run(Value):
    """The latest run of one flow for one submission."""

    flow: str
    outcome: Outcome
    prefect_run_id: str | None = None
    failure: Failure | None = None


class Stage(Value):
    flow: str
    name: str
    outcome: Outcome
    started: datetime
    seconds: float | None = None
    detail: str = ""  # what it is doing or waiting for


class LogLine(Value):
    number: int
    timestamp: datetime
    level: str
    entry: str
