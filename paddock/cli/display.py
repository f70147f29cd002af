"""How things look in a terminal. Data goes to stdout; progress and errors go to stderr."""

import re
import sys
from collections.abc import Iterable, Sequence

from pydantic_core import to_json
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from domain.submission.record import Record
from domain.submission.submission import LogLine, Outcome

out = Console(width=None if sys.stdout.isatty() else 160)
err = Console(stderr=True)

_STYLES = {"WARNING": "yellow", "ERROR": "red"}


def plain(value: object, style: str = "") -> Text:
    """Users' and models' text can neither be markup nor steer the terminal."""
    text = re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda c: ascii(c[0])[1:-1], str(value))
    return Text(text, style)


def say(message: object, style: str = "") -> None:
    err.print(plain(message, style), soft_wrap=True)


def print_json(data: object, indent: int | None = 2) -> None:
    print(to_json(data, indent=indent, ensure_ascii=True).decode(), flush=True)


def log_line(line: LogLine) -> Text:
    time = plain(f"{line.timestamp.astimezone():%H:%M:%S} ", "dim")
    return Text.assemble(time, plain(line.entry, _STYLES.get(line.level, "")))


def print_table(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    # Ids get copied, so no column may be cut short.
    columns = (Column(header, overflow="fold", no_wrap=header == "id") for header in headers)
    table = Table(*columns, box=None, pad_edge=False)
    for row in rows:
        table.add_row(*(plain("-" if cell is None else cell) for cell in row))
    out.print(table)


def print_record(record: Record) -> None:
    grid = Table.grid(Column(style="bold"), Column(overflow="fold"), padding=(0, 2))
    for name, value in _facts(record).items():
        if value:
            grid.add_row(name, plain(value))
    out.print(grid)
    if record.latencies:
        out.print()
        print_table(
            ("concurrency", "requests/s", "mean s", "p50 s", "p90 s", "requests"),
            (
                (
                    level.batch_size,
                    f"{level.throughput:.3f}",
                    *(
                        f"{s:.2f}"
                        for s in (level.latency_mean, level.latency_p50, level.latency_p90)
                    ),
                    level.samples,
                )
                for level in record.latencies
            ),
        )


def _facts(record: Record) -> dict[str, object]:
    def missing(field: str) -> str:
        return f"none ({record.missing[field]})"

    params = record.generation_params
    facts: dict[str, object] = {
        "Submission": record.submission_id,
        "Name": record.model_name != record.submission_id and record.model_name,
        "Status": record.status,
        "Failure": record.failure,
        "Developer": record.developer_uid,
        "Members": record.submissions
        and f"{', '.join(record.submissions)} ({record.submission_type})",
        "Model": " at ".join(filter(None, (record.model_repo, record.revision))),
        "Base": record.base_repo and f"{record.base_repo} at {record.base_revision}",
        "Parameters": record.model_num_parameters
        and f"{record.model_num_parameters:,} ({record.model_size}, {record.model_architecture})",
        "Quantization": record.quantization,
        "Fidelity": record.fidelity or missing("fidelity"),
        "Sampling": params and ", ".join(f"{name} {value!r}" for name, value in params),
        "Ranker": record.reward_model,
        "Stress check": record.stress_check or missing("stress_check"),
        "Hardware": ", ".join(record.gpu_counts or ()),
        "Peak throughput": f"{record.peak_throughput:.3f} requests/s"
        if record.peak_throughput
        else missing("peak_throughput"),
        "At 3.7 s": f"{record.throughput_3p7s} requests/s"
        if record.throughput_3p7s
        else missing("throughput_3p7s"),
        "Profile": record.profile_disturbed and "disturbed by live traffic",
    }
    for name, speed in record.other_profiles.items():
        at = f", {speed.throughput_3p7s} at 3.7 s" if speed.throughput_3p7s else ""
        facts[f"On {name}"] = f"{speed.peak_throughput:.3f} requests/s at the peak{at}"
    score = record.family_friendly
    facts["Family friendly"] = (score and score.overall) or missing("family_friendly_score")
    if score:
        facts |= {"  ordinary": score.ordinary, "  provoking": score.provoking}
        facts["  flagged"] = ", ".join(f"{n} for {why}" for why, n in score.categories.items() if n)
        facts["  method"] = score.method + " (outdated)" * record.family_friendly_outdated
    if interval := record.celo_interval:
        facts["Rating"] = (
            f"{record.celo_rating:.0f} (95% interval {interval[0]:.0f} to {interval[1]:.0f}), "
            f"{record.win_ratio:.0%} of {record.num_battles:,} battles won"
        )
    facts["Arena"] = record.retirement or (record.pinned and "pinned")
    facts["Ineligible"] = record.ineligible_reason
    facts["Stages"] = ", ".join(
        f"{stage.name} {stage.seconds:.1f} s"
        for stage in record.stages
        if stage.outcome is Outcome.COMPLETED and stage.seconds and stage.seconds >= 0.5
    )
    return facts
