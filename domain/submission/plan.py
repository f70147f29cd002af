"""The result of inspection: a submission's pinned models, GPU class and formatters."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal

from pydantic import Field

from domain.chat.conversation import Conversation, ReplicaRequest
from domain.chat.formatter import PRESETS, Formatter, Preset
from domain.chat.params import MAX_OUTPUT_TOKENS, GenerationParams
from domain.deployment.artifact import PROCESS_BYTES, ModelFacts
from domain.deployment.gpus import GpuClass, place
from domain.deployment.resources import Quantization, ReplicaPlan, artifact_key
from domain.deployment.source import Source
from domain.errors import InvalidInput
from domain.values import Value


class Part(Value):
    """A model that a submission needs: its language model, or its ranker."""

    source: Source
    facts: ModelFacts
    quantization: Quantization | Literal["ranker"] = Field(alias="profile")
    base: Source | None = None  # if the source is an adapter

    @property
    def artifact(self) -> str:
        return artifact_key("+".join(source.key for source in self.sources), self.quantization)

    @property
    def sources(self) -> list[Source]:
        return [self.source, self.base] if self.base else [self.source]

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
    """How a submission is deployed. A redeploy reuses the same plan."""

    model: Part
    ranker: Part | None
    gpu_class: str
    formatter: Formatter
    reward_formatter: Formatter

    @property
    def replica(self) -> ReplicaPlan:
        ranker = self.ranker.artifact if self.ranker else None
        return ReplicaPlan(
            model=self.model.artifact,
            gpu_class=self.gpu_class,
            ranker=ranker,
            memory=_memory(self.model, self.ranker),
        )

    @property
    def replicas(self) -> list[ReplicaPlan]:
        return [self.replica]

    def fit_among(self, classes: Mapping[str, GpuClass]) -> str:
        """Return the smallest of these GPU classes that fits. Raises if none does."""
        assert self.model.quantization != "ranker"
        ranker = self.ranker.facts if self.ranker else None
        placement = place(classes, self.model.facts, ranker, self.model.quantization, lambda _: 0)
        return placement.gpu_class


class Member(Value):
    """One model with its settings. A blend keeps a copy, and so outlives its members."""

    submission_id: str
    plan: Plan
    params: GenerationParams

    def with_params(self, changes: Mapping[str, Any]) -> "Member":
        """Override parameters. Stopping words are appended, and the reply length is clamped."""
        fields = self.params.model_dump() | dict(changes)
        fields["stopping_words"] = self.params.stopping_words + changes.get("stopping_words", [])
        context = self.plan.model.facts.context_length or 2 * MAX_OUTPUT_TOKENS
        fields["max_output_tokens"] = min(
            fields["max_output_tokens"], MAX_OUTPUT_TOKENS, context // 2
        )
        return self.model_copy(update={"params": GenerationParams.parse(fields)})

    def request(self, conversation: Conversation, seed: int | None = None) -> ReplicaRequest:
        return ReplicaRequest(
            conversation=conversation,
            params=self.params,
            formatter=self.plan.formatter,
            reward_formatter=self.plan.reward_formatter,
            seed=seed,
        )


class BlendPlan(Value):
    members: tuple[Member, ...]
    asked: int  # how many members reply each turn
    ranker: Part | None  # without one, the first member's ranker chooses
    reward_formatter: Formatter

    @property
    def ranker_replica(self) -> ReplicaPlan:
        """The replica that ranks: a member's if it has the ranker, or else a ranker-only one."""
        replicas = [member.plan.replica for member in self.members]
        if self.ranker is None:
            return replicas[0]
        ranker_only = ReplicaPlan(
            model=None,
            gpu_class=replicas[0].gpu_class,
            ranker=self.ranker.artifact,
            memory=_memory(self.ranker),
        )
        return next((each for each in replicas if each.ranker == ranker_only.ranker), ranker_only)

    @property
    def replicas(self) -> list[ReplicaPlan]:
        return list(
            dict.fromkeys([*(each.plan.replica for each in self.members), self.ranker_replica])
        )

    def choice(self, conversation: Conversation, texts: Sequence[str]) -> ReplicaRequest:
        changes = {"texts": tuple(texts), "reward_formatter": self.reward_formatter}
        return self.members[0].request(conversation).model_copy(update=changes)


def _memory(*parts: Part | None) -> float:
    return PROCESS_BYTES + sum(
        part.facts.replica_memory(part.quantization) for part in parts if part
    )
