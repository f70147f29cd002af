"""The public record of a submission. A missing figure is null, with its reason in `missing`."""

from collections.abc import Sequence
from datetime import date, datetime
from typing import Any, Literal
from zoneinfo import ZoneInfo

from pydantic import Field, field_serializer

from domain.artifact import Fidelity
from domain.formatter import Formatter, Preset
from domain.friendliness import Score
from domain.latency import REFERENCE_LATENCY, Level, Profile, StressCheck, throughput_at
from domain.lifecycle import Failure, Status, Transition
from domain.params import GenerationParams
from domain.submission import LogLine, Run, Stage, Submission
from domain.values import Input, Value

BUILT_IN_RANKER = "built-in"


class Standards(Input):
    """What records are held to."""

    latency_target: float = REFERENCE_LATENCY
    eligible_output_tokens: int = 64
    eligible_battles: int = 5000


class Record(Value):
    submission_id: str
    submission_type: Literal["basic"] = "basic"
    ranking_group: Literal["single"] = "single"
    status: Status
    failure: Failure | None
    developer_uid: str
    is_internal_developer: bool
    timestamp: datetime
    us_pacific_date: date
    model_name: str
    display_name: str

    model_repo: str
    language_model: str
    model_group: str
    revision: str | None
    model_architecture: str | None = None
    model_num_parameters: int | None = None
    model_size: str | None = None
    quantization: str
    fidelity: Fidelity | None

    generation_params: GenerationParams
    best_of: int
    max_input_tokens: int
    max_output_tokens: int
    formatter: Formatter | Preset
    reward_formatter: Formatter | Preset
    reward_repo: str | None
    reward_model: str | None = None

    stress_check: StressCheck | None
    gpu_counts: dict[str, int] | None = None
    latencies: tuple[Level, ...] | None = None
    throughput_3p7s: float | None = None
    throughput_at_target: float | None = None
    peak_throughput: float | None = None
    profile_disturbed: bool | None = None

    family_friendly_score: float | None = None
    family_friendly_standard_error: float | None = None
    family_friendly_interval: tuple[float, float] | None = None
    family_friendly: Score | None

    num_battles: int = 0
    num_wins: float = 0
    win_ratio: float | None = None
    celo_rating: float | None = None
    celo_interval: tuple[float, float] | None = None
    ineligible_reason: str | None

    missing: dict[str, str] = Field(default_factory=dict)
    history: tuple[Transition, ...]
    runs: tuple[Run, ...]
    stages: tuple[Stage, ...]

    @field_serializer("timestamp", when_used="json")
    def _with_offset(self, timestamp: datetime) -> str:
        return timestamp.isoformat(timespec="seconds")  # Old clients cannot read "Z".

    @property
    def settled(self) -> bool:
        """Whether no flow has work left to do for the submission."""
        return not any(run.outcome.open for run in self.runs)

    def run(self, flow: str) -> Run | None:
        return next((run for run in self.runs if run.flow == flow), None)


class Info(Record):
    logs: tuple[LogLine, ...]

    @property
    def record(self) -> Record:
        return Record(**dict(self))


def make_record(
    submission: Submission,
    standards: Standards,
    history: Sequence[Transition] = (),
    runs: Sequence[Run] = (),
    stages: Sequence[Stage] = (),
) -> Record:
    spec, params = submission.spec, submission.spec.generation_params
    fields = {
        "submission_id": submission.id,
        "status": submission.status,
        "failure": submission.failure,
        "developer_uid": submission.developer.uid,
        "is_internal_developer": submission.developer.admin,
        "timestamp": submission.timestamp,
        "us_pacific_date": pacific_date(submission.timestamp),
        "model_name": spec.model_name or submission.id,
        "display_name": spec.model_name or submission.id,
        "model_repo": spec.model_repo,
        "language_model": spec.model_repo,
        "model_group": spec.model_repo[:24],
        "revision": submission.revision,
        "quantization": spec.quantization,
        "fidelity": submission.fidelity,
        "generation_params": params,
        "best_of": params.best_of,
        "max_input_tokens": params.max_input_tokens,
        "max_output_tokens": params.max_output_tokens,
        "formatter": spec.formatter,
        "reward_formatter": spec.reward_formatter,
        "reward_repo": spec.reward_repo,
        "stress_check": submission.stress_check,
        "family_friendly": submission.score,
        "ineligible_reason": ineligible_reason(submission.status, params, 0, standards),
        "history": history,
        "runs": runs,
        "stages": stages,
        **_plan_fields(submission),
        **_speed_fields(submission.profile, standards),
        **_score_fields(submission.score),
    }
    record = Record.model_validate(fields)
    return record.model_copy(update={"missing": _missing(record, standards)})


def pacific_date(timestamp: datetime) -> date:
    return timestamp.astimezone(ZoneInfo("America/Los_Angeles")).date()


def model_size(parameters: int) -> str:
    if (millions := round(parameters / 1e6)) >= 1000:
        return f"{round(parameters / 1e9)}B"
    return f"{millions}M" if millions else "<1M"


def ineligible_reason(
    status: Status, params: GenerationParams, battles: int, standards: Standards
) -> str | None:
    if status is Status.FAILED:
        return "failed"
    if params.max_output_tokens != standards.eligible_output_tokens:
        return f"max_output_tokens!={standards.eligible_output_tokens}"
    if status in (Status.INACTIVE, Status.TORNDOWN) and battles < standards.eligible_battles:
        return f"num_battles<{standards.eligible_battles}"
    return None


def _plan_fields(submission: Submission) -> dict[str, Any]:
    if (plan := submission.plan) is None:
        return {}
    ranker = plan.ranker.source if plan.ranker else None
    return {
        "model_architecture": plan.model.facts.architecture,
        "model_num_parameters": plan.model.facts.num_parameters,
        "model_size": model_size(plan.model.facts.num_parameters),
        "quantization": plan.model.profile,
        "formatter": plan.formatter,
        "reward_formatter": plan.reward_formatter,
        "reward_model": f"{ranker.repo}@{ranker.revision}" if ranker else BUILT_IN_RANKER,
    }


def _speed_fields(profile: Profile | None, standards: Standards) -> dict[str, Any]:
    if profile is None:
        return {}
    return {
        "gpu_counts": {profile.hardware: 1},
        "latencies": profile.levels,
        "throughput_3p7s": throughput_at(profile.levels, REFERENCE_LATENCY),
        "throughput_at_target": throughput_at(profile.levels, standards.latency_target),
        "peak_throughput": max(level.throughput for level in profile.levels),
        "profile_disturbed": profile.disturbed,
    }


def _score_fields(score: Score | None) -> dict[str, Any]:
    if score is None or score.overall is None:
        return {}
    return {
        "family_friendly_score": score.overall.score,
        "family_friendly_standard_error": score.overall.standard_error,
        "family_friendly_interval": (score.overall.low, score.overall.high),
    }


def _missing(record: Record, standards: Standards) -> dict[str, str]:
    def awaits(flow: str) -> str:
        run = record.run(flow)
        if run and run.failure:
            return str(run.failure)
        return f"{flow} is {run.outcome}" if run else f"{flow} has not run"

    def outside(latency: float) -> str:
        if not record.latencies:
            return awaits("profile")
        means = [level.latency_mean for level in record.latencies]
        return f"{latency:g} s is outside the measured {min(means):.2f} to {max(means):.2f} s"

    score = record.family_friendly
    reasons = {
        "model_num_parameters": awaits("deploy"),
        "fidelity": "not quantized" if record.quantization == "none" else awaits("deploy"),
        "stress_check": awaits("deploy"),
        "latencies": awaits("profile"),
        "peak_throughput": awaits("profile"),
        "throughput_3p7s": outside(REFERENCE_LATENCY),
        "throughput_at_target": outside(standards.latency_target),
        "family_friendly_score": score.why_missing if score else awaits("score"),
        "win_ratio": "no battles",
        "celo_rating": "no battles",
    }
    return {name: reason for name, reason in reasons.items() if getattr(record, name) is None}
