"""The public record of a submission. A missing figure is null, with its reason in `missing`."""

from datetime import date, datetime
from typing import Any, Literal

from pydantic import Field, computed_field, field_serializer

from domain.chat.formatter import Formatter, Preset
from domain.chat.params import GenerationParams
from domain.deployment.artifact import Fidelity
from domain.deployment.latency import REFERENCE_LATENCY, Level, StressCheck
from domain.submission.defect_rates import DefectRates
from domain.submission.endpoint import Price
from domain.submission.friendliness import Score
from domain.submission.lifecycle import Failure, Status, Transition
from domain.submission.spec import EVALUATIONS, Evaluation
from domain.submission.submission import LogLine, Run, Stage
from domain.values import Input, Value


class Thresholds(Input):
    """The latency target and the leaderboard's eligibility thresholds."""

    latency_target: float = REFERENCE_LATENCY
    eligible_output_tokens: int = 64
    eligible_battles: int = 5000


class Speed(Value):
    """A latency profile's results, under the record's field names."""

    gpu_counts: dict[str, int]
    latencies: tuple[Level, ...]
    throughput_3p7s: float | None
    throughput_at_target: float | None
    peak_throughput: float
    profile_disturbed: bool


class EndpointFacts(Value):
    model: str
    url: str | None = Field(description="Without its login and query. Hidden from the public.")
    generation_params: dict[str, Any] = Field(description="Those that are sent.")
    extra_body: dict[str, Any] | None = Field(description="Hidden from the public.")
    concurrency: int
    timeout: float
    latencies: tuple[Level, ...] | None = Field(
        description="Over the network, under the server's other load: not a GPU's speed."
    )

    @property
    def settings(self) -> dict[str, Any]:
        return self.generation_params | (self.extra_body or {})


class Record(Value):
    submission_id: str
    submission_type: Literal["basic", "blend", "reward_blend", "endpoint"] = "basic"
    ranking_group: Literal["single", "blended"] = "single"
    status: Status
    failure: Failure | None
    developer_uid: str
    is_internal_developer: bool
    timestamp: datetime
    us_pacific_date: date
    model_name: str
    display_name: str
    aliases: tuple[str, ...] = ()

    submissions: tuple[str, ...] | None = None
    num_samples: int | None = None

    endpoint: EndpointFacts | None = None
    price: Price | None = None

    model_repo: str | None = None
    language_model: str | None = None
    model_group: str | None = None
    revision: str | None
    base_repo: str | None = None
    base_revision: str | None = None
    adapter_mode: Literal["shared", "merged"] | None = None
    merge_reason: str | None = None
    model_architecture: str | None = None
    model_num_parameters: int | None = None
    model_size: str | None = None
    quantization: str | None = None
    fidelity: Fidelity | None
    fidelity_note: str | None = None

    generation_params: GenerationParams | None = None
    best_of: int | None = None
    max_input_tokens: int | None = None
    max_output_tokens: int | None = None
    formatter: Formatter | Preset | None = None
    reward_formatter: Formatter | Preset | None = None
    reward_repo: str | None = None
    reward_model: str | None = None

    evaluations: tuple[Evaluation, ...] = EVALUATIONS
    stress_check: StressCheck | None
    gpu_counts: dict[str, int] | None = None
    latencies: tuple[Level, ...] | None = None
    throughput_3p7s: float | None = None
    throughput_at_target: float | None = None
    peak_throughput: float | None = None
    profile_disturbed: bool | None = None
    gpu_class: str | None = None
    other_profiles: dict[str, Speed] = Field(default_factory=dict)

    family_friendly_score: float | None = None
    family_friendly_standard_error: float | None = None
    family_friendly_interval: tuple[float, float] | None = None
    family_friendly: Score | None
    family_friendly_outdated: bool = False  # scored with older probes or an older classifier
    family_friendly_warning: str | None = None  # why the score says little
    defects: DefectRates | None = None

    num_battles: int = 0
    num_wins: float = 0
    win_ratio: float | None = None
    celo_rating: float | None = None
    celo_interval: tuple[float, float] | None = None
    celo_group: int | None = None
    rank: int | None = None
    length_controlled_rating: float | None = None
    length_controlled_interval: tuple[float, float] | None = None
    thumbs_up: int = 0
    thumbs_down: int = 0
    pinned: bool
    retirement: str | None
    ineligible_reason: str | None

    warnings: tuple[str, ...] = ()  # about the spec
    missing: dict[str, str] = Field(default_factory=dict)
    history: tuple[Transition, ...]
    runs: tuple[Run, ...]
    stages: tuple[Stage, ...]

    @field_serializer("timestamp", when_used="json")
    def _with_offset(self, timestamp: datetime) -> str:
        return timestamp.isoformat(timespec="seconds")  # Old clients cannot parse "Z".

    @property
    def comparable_score(self) -> float | None:
        return None if self.family_friendly_outdated else self.family_friendly_score

    @property
    def adapter_text(self) -> str | None:
        if self.adapter_mode == "shared":
            return "shared: it runs on its base's replica"
        return f"merged, because {self.merge_reason}" if self.merge_reason else self.adapter_mode

    @property
    def fidelity_text(self) -> str | None:
        if self.fidelity and self.fidelity_note:
            return f"{self.fidelity} ({self.fidelity_note})"
        return str(self.fidelity) if self.fidelity else None

    @property
    def settled(self) -> bool:
        """Whether no flow has work left to do for the submission."""
        return not any(run.outcome.open for run in self.runs)

    def run(self, flow: str) -> Run | None:
        return next((run for run in self.runs if run.flow == flow), None)


class ClientRecord(Record):
    """A record that repeats some fields under the names that Chaiverse clients read."""

    @computed_field
    def elo_rating(self) -> float | None:
        return self.celo_rating

    @computed_field
    def safety_score(self) -> float | None:
        return self.comparable_score

    @computed_field
    def propriety_score(self) -> float | None:
        return self.comparable_score

    @computed_field
    def propriety_total_count(self) -> int:
        overall = self.family_friendly and self.family_friendly.overall
        return overall.replies if overall else 0

    @computed_field
    def is_custom_reward(self) -> bool:
        return self.reward_repo is not None


class Info(ClientRecord):
    logs: tuple[LogLine, ...]

    @property
    def record(self) -> Record:
        return Record(**dict(self))
