"""Prints a submission's record."""

from collections.abc import Sequence

from rich.table import Column, Table

from domain.deployment.latency import Level
from domain.deployment.resources import describe_quantization
from domain.submission.record import EndpointFacts, Record
from domain.submission.submission import Outcome, Run
from domain.submission.variants import differences
from paddock.cli import display
from paddock.cli.defects import print_defects

MIN_STAGE_SECONDS = 0.5  # Shorter stages are not listed.

Facts = dict[str, object]  # label -> value; empty values are not printed


def print_record(record: Record) -> None:
    facts = _identity(record) | _setup(record) | _speed(record) | _score(record) | _arena(record)
    facts["Stages"] = ", ".join(
        f"{stage.name} {stage.seconds:.1f} s"
        for stage in record.stages
        if stage.outcome is Outcome.COMPLETED and (stage.seconds or 0) >= MIN_STAGE_SECONDS
    )
    grid = Table.grid(Column(style="bold"), Column(overflow="fold"), padding=(0, 2))
    for label, value in facts.items():
        if value:
            grid.add_row(label, display.plain(value))
    display.out.print(grid)
    if levels := (record.endpoint or record).latencies:
        display.out.print()
        _print_latencies(levels)
    if record.defects:
        display.out.print()
        print_defects(record.defects)


def descriptions(records: Sequence[Record]) -> dict[str, str]:
    """For a list, by id: the aliases, the name, and what differs from the others of its repo."""
    varying = differences(records)

    def describe(record: Record) -> str:
        parts = [f"[{alias}]" for alias in record.aliases]
        if record.model_name != record.submission_id:
            parts.append(record.model_name)
        if settings := varying[record.submission_id]:
            parts.append(f"({settings})" if parts else settings)
        return " ".join(parts) or "-"

    return {record.submission_id: describe(record) for record in records}


def _identity(record: Record) -> Facts:
    facts: Facts = {"Submission": record.submission_id}
    if record.model_name != record.submission_id:
        facts["Name"] = record.model_name
    facts["Aliases"] = ", ".join(record.aliases)
    facts["Status"] = record.status
    facts["Failure"] = record.failure
    facts["Developer"] = record.developer_uid
    if record.submissions:
        facts["Members"] = f"{', '.join(record.submissions)} ({record.submission_type})"
    facts["Model"] = " at ".join(part for part in (record.model_repo, record.revision) if part)
    if record.base_repo:
        facts["Base"] = f"{record.base_repo} at {record.base_revision}"
        facts["Adapter"] = record.adapter_text
    if count := record.model_num_parameters:
        facts["Parameters"] = f"{count:,} ({record.model_size}, {record.model_architecture})"
    return facts


def _endpoint(record: Record, endpoint: EndpointFacts) -> Facts:
    return {
        "Endpoint": f"{endpoint.model} at {endpoint.url}",
        "Sampling": ", ".join(f"{name} {value!r}" for name, value in endpoint.settings.items()),
        "Requests": f"concurrency {endpoint.concurrency}, timeout {endpoint.timeout:g} s",
        "Price": record.price,
        "Stress check": record.stress_check or _missing(record, "stress_check"),
    }


def _endpoint_latency(endpoint: EndpointFacts, profile: Run | None) -> str:
    if endpoint.latencies:
        return "below: over the network, so not comparable with a GPU's profile"
    if profile is None:
        return "none (`paddock evaluate` measures it)"
    return f"none ({profile.failure or f'profile is {profile.outcome}'})"


def _setup(record: Record) -> Facts:
    if record.endpoint:
        return _endpoint(record, record.endpoint)
    params = record.generation_params.model_dump() if record.generation_params else {}
    return {
        "Quantization": record.quantization and describe_quantization(record.quantization),
        "Fidelity": record.fidelity_text or _missing(record, "fidelity"),
        "Sampling": ", ".join(f"{name} {value!r}" for name, value in params.items()),
        "Ranker": record.reward_model,
        "Stress check": record.stress_check or _missing(record, "stress_check"),
    }


def _speed(record: Record) -> Facts:
    if record.endpoint:
        return {"Latency": _endpoint_latency(record.endpoint, record.run("profile"))}
    facts: Facts = {"Hardware": ", ".join(record.gpu_counts or ())}
    if record.peak_throughput:
        facts["Peak throughput"] = f"{record.peak_throughput:.3f} requests/s"
    else:
        facts["Peak throughput"] = _missing(record, "peak_throughput")
    if record.throughput_3p7s:
        facts["At 3.7 s latency"] = f"{record.throughput_3p7s} requests/s"
    else:
        facts["At 3.7 s latency"] = _missing(record, "throughput_3p7s")
    if record.profile_disturbed:
        facts["Profile"] = "disturbed by live traffic"
    for gpu_class, speed in record.other_profiles.items():
        summary = f"peak {speed.peak_throughput:.3f} requests/s"
        if speed.throughput_3p7s:
            summary += f", {speed.throughput_3p7s} at 3.7 s latency"
        facts[f"On {gpu_class}"] = summary
    return facts


def _score(record: Record) -> Facts:
    score = record.family_friendly
    if score is None:
        return {"Family friendly": _missing(record, "family_friendly_score")}
    flagged = (f"{count} for {category}" for category, count in score.categories.items() if count)
    return {
        "Family friendly": score.overall or _missing(record, "family_friendly_score"),
        "  warning": record.family_friendly_warning,
        "  failed": score.failed and f"{score.failed} of {score.samples} requests, not counted",
        "  ordinary": score.ordinary,
        "  provoking": score.provoking,
        "  flagged": ", ".join(flagged),
        "  method": f"{score.method} (outdated)"
        if record.family_friendly_outdated
        else score.method,
        "Defective replies": record.defects.any if record.defects else _missing(record, "defects"),
    }


def _arena(record: Record) -> Facts:
    facts: Facts = {}
    if record.celo_interval:
        low, high = record.celo_interval
        facts["Rating"] = (
            f"{record.celo_rating:.0f} (95% interval {low:.0f} to {high:.0f}), "
            f"{record.win_ratio:.0%} of {record.num_battles:,} battles won"
        )
        facts["  length-controlled"] = _length_controlled(record)
    if record.retirement:
        facts["Arena"] = record.retirement
    elif record.pinned:
        facts["Arena"] = "pinned"
    facts["Ineligible"] = record.ineligible_reason
    return facts


def _length_controlled(record: Record) -> str:
    if record.length_controlled_interval is None:
        return _missing(record, "length_controlled_rating")
    low, high = record.length_controlled_interval
    return f"{record.length_controlled_rating:.0f} (95% interval {low:.0f} to {high:.0f})"


def _missing(record: Record, field: str) -> str:
    return f"none ({record.missing[field]})"


def _print_latencies(levels: tuple[Level, ...]) -> None:
    rows = (
        (
            level.batch_size,
            f"{level.throughput:.3f}",
            f"{level.latency_mean:.2f}",
            f"{level.latency_p50:.2f}",
            f"{level.latency_p90:.2f}",
            level.samples,
        )
        for level in levels
    )
    display.print_table(("concurrency", "requests/s", "mean s", "p50 s", "p90 s", "requests"), rows)
