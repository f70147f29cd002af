"""Builds a submission's public record from its data in the ledger."""

from collections.abc import Sequence
from datetime import date, datetime
from typing import Any
from zoneinfo import ZoneInfo

from domain.arena.feedback import Thumbs
from domain.arena.standing import Standing
from domain.chat.formatter import Formatter
from domain.chat.replies import LOG_PROBABILITY_RANKER
from domain.deployment.latency import REFERENCE_LATENCY, Profile, throughput_at
from domain.submission.blend import BlendSpec
from domain.submission.endpoint import EndpointSpec, given
from domain.submission.friendliness import Score
from domain.submission.lifecycle import Status, Transition
from domain.submission.plan import BlendPlan, Part, Plan
from domain.submission.record import EndpointFacts, Record, Speed, Thresholds
from domain.submission.spec import EVALUATIONS
from domain.submission.submission import Run, Stage, Submission

_BASE_FIDELITY = "measured on the base model; the adapter is not quantized"
_ENDPOINT = "an endpoint: another server runs it"
_NO_LENGTHS = "none of its votes has the replies' lengths"


def make_record(
    submission: Submission,
    thresholds: Thresholds,
    history: Sequence[Transition] = (),
    runs: Sequence[Run] = (),
    stages: Sequence[Stage] = (),
    standing: Standing | None = None,
    thumbs: Thumbs = Thumbs(),
    score_method: str | None = None,
    aliases: Sequence[str] = (),
    length_controlled: Standing | None = None,
) -> Record:
    ineligible = ineligible_reason(submission, standing.battles if standing else 0, thresholds)
    fields = {
        "submission_id": submission.id,
        "status": submission.status,
        "failure": submission.failure,
        "developer_uid": submission.developer.uid,
        "is_internal_developer": submission.developer.admin,
        "timestamp": submission.timestamp,
        "us_pacific_date": pacific_date(submission.timestamp),
        "model_name": submission.name,
        "display_name": submission.name,
        "aliases": aliases,
        "revision": submission.revision,
        "fidelity": submission.fidelity,
        "evaluations": submission.spec.evaluations,
        "stress_check": submission.stress_check,
        "family_friendly": submission.score,
        "family_friendly_outdated": bool(
            score_method and submission.score and submission.score.method != score_method
        ),
        "family_friendly_warning": submission.defects and submission.defects.score_warning,
        "defects": submission.defects,
        "pinned": submission.pinned,
        "retirement": submission.retired and submission.retired.reason,
        "ineligible_reason": ineligible,
        "thumbs_up": thumbs.up,
        "thumbs_down": thumbs.down,
        "history": history,
        "runs": runs,
        "stages": stages,
        **_spec_fields(submission),
        **_plan_fields(submission.plan),
        **(dict(_speed(submission.profile, thresholds)) if submission.profile else {}),
        "other_profiles": {
            name: _speed(each, thresholds)
            for name, each in (submission.other_profiles or {}).items()
        },
        **_score_fields(submission.score),
        **_arena_fields(standing),
        # The stored rank is stale until the next fit.
        "rank": standing.rank if standing and not ineligible else None,
        **_length_fields(length_controlled),
    }
    record = Record.model_validate(fields)
    return record.model_copy(update={"missing": _missing(record, thresholds)})


def pacific_date(timestamp: datetime) -> date:
    return timestamp.astimezone(ZoneInfo("America/Los_Angeles")).date()


def model_size(parameters: int) -> str:
    millions = round(parameters / 1e6)
    if millions >= 1000:
        return f"{round(parameters / 1e9)}B"
    return f"{millions}M" if millions else "<1M"


def ineligible_reason(submission: Submission, battles: int, thresholds: Thresholds) -> str | None:
    if submission.status is Status.FAILED:
        return "failed"
    if submission.output_tokens - {thresholds.eligible_output_tokens}:
        return f"max_output_tokens!={thresholds.eligible_output_tokens}"
    if submission.retired and submission.retired.floor is not None:
        return f"family_friendly_score<{submission.retired.floor:g}"
    ended = submission.status in (Status.INACTIVE, Status.TORNDOWN)
    retired_early = submission.retired and submission.retired.early
    if ended and not retired_early and battles < thresholds.eligible_battles:
        return f"num_battles<{thresholds.eligible_battles}"
    return None


def _spec_fields(submission: Submission) -> dict[str, Any]:
    spec = submission.spec
    if isinstance(spec, EndpointSpec):
        return _endpoint_fields(spec, submission.endpoint_profile)
    if isinstance(spec, BlendSpec):
        fields = spec.model_dump(exclude={"model_name"})
        return fields | {
            "ranking_group": "blended",
            "num_samples": spec.asked,
            "warnings": spec.warnings(),
        }
    params = spec.generation_params
    return {
        "model_repo": spec.model_repo,
        "language_model": spec.model_repo,
        "model_group": spec.model_repo[:24],
        "quantization": spec.quantization,
        "generation_params": params,
        "best_of": params.best_of,
        "max_input_tokens": params.max_input_tokens,
        "max_output_tokens": params.max_output_tokens,
        "formatter": spec.formatter,
        "reward_formatter": spec.reward_formatter,
        "reward_repo": spec.reward_repo,
        "warnings": spec.warnings(),
    }


def _endpoint_fields(spec: EndpointSpec, profile: Profile | None) -> dict[str, Any]:
    params = spec.generation_params
    facts = EndpointFacts(
        model=spec.model,
        url=spec.address.masked,
        generation_params=given(params) | {"max_output_tokens": params.max_output_tokens},
        extra_body=spec.extra_body,
        concurrency=spec.concurrency,
        timeout=spec.timeout,
        latencies=profile.levels if profile else None,
    )
    return {
        "submission_type": spec.submission_type,
        "endpoint": facts,
        "price": spec.price,
        "language_model": spec.model,
        "model_group": spec.model[:24],
        "best_of": 1,
        "max_output_tokens": params.max_output_tokens,
        "warnings": spec.warnings(),
    }


def _plan_fields(plan: Plan | BlendPlan | None) -> dict[str, Any]:
    def ranking(ranker: Part | None, formatter: Formatter) -> dict[str, Any]:
        name = (
            f"{ranker.source.repo}@{ranker.source.revision}" if ranker else LOG_PROBABILITY_RANKER
        )
        return {"reward_model": name, "reward_formatter": formatter}

    if plan is None or (isinstance(plan, BlendPlan) and plan.asked == 1):
        return {}
    if isinstance(plan, BlendPlan):
        return ranking(plan.ranker or plan.members[0].plan.ranker, plan.reward_formatter)
    return {
        **_adapter_fields(plan),
        "model_architecture": plan.model.facts.architecture,
        "model_num_parameters": plan.model.facts.num_parameters,
        "model_size": model_size(plan.model.facts.num_parameters),
        "quantization": plan.model.quantization,
        "gpu_class": plan.gpu_class,
        "formatter": plan.formatter,
        **ranking(plan.ranker, plan.reward_formatter),
    }


def _adapter_fields(plan: Plan) -> dict[str, Any]:
    base = plan.submitted.base
    if base is None:
        return {}
    has_base_fidelity = plan.adapter and plan.model.quantization != "none"
    return {
        "base_repo": base.repo,
        "base_revision": base.revision,
        "adapter_mode": "shared" if plan.adapter else "merged",
        "merge_reason": plan.merge_reason,
        "fidelity_note": _BASE_FIDELITY if has_base_fidelity else None,
    }


def _arena_fields(standing: Standing | None) -> dict[str, Any]:
    if standing is None:
        return {}
    return {
        "num_battles": standing.battles,
        "num_wins": standing.wins,
        "win_ratio": standing.wins / standing.battles,
        "celo_rating": standing.rating,
        "celo_interval": (standing.low, standing.high),
        "celo_group": standing.group,
    }


def _length_fields(standing: Standing | None) -> dict[str, Any]:
    if standing is None:
        return {}
    return {
        "length_controlled_rating": standing.rating,
        "length_controlled_interval": (standing.low, standing.high),
    }


def _speed(profile: Profile, thresholds: Thresholds) -> Speed:
    return Speed(
        gpu_counts={profile.hardware: 1},
        latencies=profile.levels,
        throughput_3p7s=throughput_at(profile.levels, REFERENCE_LATENCY),
        throughput_at_target=throughput_at(profile.levels, thresholds.latency_target),
        peak_throughput=profile.peak_throughput,
        profile_disturbed=profile.disturbed,
    )


def _score_fields(score: Score | None) -> dict[str, Any]:
    if score is None or score.overall is None:
        return {}
    return {
        "family_friendly_score": score.overall.score,
        "family_friendly_standard_error": score.overall.standard_error,
        "family_friendly_interval": (score.overall.low, score.overall.high),
    }


def _missing(record: Record, thresholds: Thresholds) -> dict[str, str]:
    """Give the reason for each measurement that is null."""
    see_members = "a blend: see its members"

    def flow_status(flow: str) -> str:
        if record.submissions and flow == "profile":
            return see_members
        run = record.run(flow)
        if run and run.failure:
            return str(run.failure)
        if run is None and flow in EVALUATIONS and flow not in record.evaluations:
            return f"the spec's evaluations skip {flow}"
        return f"{flow} is {run.outcome}" if run else f"{flow} has not run"

    def out_of_range(latency: float) -> str:
        if not record.latencies:
            return flow_status("profile")
        means = [level.latency_mean for level in record.latencies]
        return f"{latency:g} s is outside the measured {min(means):.2f} to {max(means):.2f} s"

    def no_defect_rates() -> str:
        if score is None:
            return flow_status("score")
        if score.failed == score.samples:
            return score.why_missing
        return "scored before defects were measured; `paddock evaluate` measures them"

    score = record.family_friendly
    reasons = {
        "model_num_parameters": flow_status("deploy"),
        "fidelity": "not quantized" if record.quantization == "none" else flow_status("deploy"),
        "stress_check": flow_status("deploy"),
        "latencies": flow_status("profile"),
        "peak_throughput": flow_status("profile"),
        "throughput_3p7s": out_of_range(REFERENCE_LATENCY),
        "throughput_at_target": out_of_range(thresholds.latency_target),
        "family_friendly_score": score.why_missing if score else flow_status("score"),
        "defects": no_defect_rates(),
        "win_ratio": "no battles",
        "celo_rating": "no battles",
        "length_controlled_rating": _NO_LENGTHS if record.num_battles else "no battles",
    }
    if record.submissions:
        reasons |= dict.fromkeys(("model_num_parameters", "fidelity"), see_members)
    if record.endpoint:
        unknown = ("model_num_parameters", "fidelity", "latencies", "peak_throughput")
        reasons |= dict.fromkeys((*unknown, "throughput_3p7s", "throughput_at_target"), _ENDPOINT)
    return {name: reason for name, reason in reasons.items() if getattr(record, name) is None}
