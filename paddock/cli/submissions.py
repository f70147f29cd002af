"""Commands that list, show and manage existing submissions."""

from typing import Annotated

import typer

from domain.errors import PaddockError
from domain.submission.friendliness import Sample
from domain.submission.record import Record
from paddock.cli import display
from paddock.cli.options import JsonFlag, NoWaitFlag, SubmissionIdArg, connect
from paddock.cli.progress import follow_deploy, follow_teardown, watch
from paddock.cli.records import descriptions, print_record
from paddock.client import submission_path


def deactivate(
    submission_id: SubmissionIdArg, no_wait: NoWaitFlag = False, as_json: JsonFlag = False
) -> None:
    """Stop serving a submission, but keep its weights for a redeploy."""
    _act(submission_id, "deactivate", no_wait, as_json)


def redeploy(
    submission_id: SubmissionIdArg, no_wait: NoWaitFlag = False, as_json: JsonFlag = False
) -> None:
    """Deploy an inactive submission again."""
    _act(submission_id, "redeploy", no_wait, as_json)


def teardown(
    submission_id: SubmissionIdArg, no_wait: NoWaitFlag = False, as_json: JsonFlag = False
) -> None:
    """Stop serving a submission and release its weights. Its record and log are kept."""
    _act(submission_id, "teardown", no_wait, as_json)


def evaluate(
    submission_id: SubmissionIdArg,
    gpu: Annotated[
        str, typer.Option(metavar="CLASS", help="Only profile speed, on this GPU class.")
    ] = "",
    no_wait: NoWaitFlag = False,
    as_json: JsonFlag = False,
) -> None:
    """Add samples to the score and the defect rates, and profile speed if it is not yet known."""
    client = connect()
    seen = len(client.info(submission_id).logs)
    record = Record(**client.call("POST", submission_path(submission_id, "evaluate"), gpu=gpu))
    started = {run.flow for run in record.runs if run.outcome.open}
    if not no_wait:
        record = watch(client, record.submission_id, lambda info: info.settled, seen).record
    if as_json:
        display.print_json(record)
    else:
        print_record(record)
    failures = [run.failure for run in record.runs if run.failure and run.flow in started]
    if failures:
        raise PaddockError(str(failures[0]))


def list_(as_json: JsonFlag = False) -> None:
    """List submissions, newest first."""
    records = connect().records()
    if as_json:
        display.print_json(records)
    elif not records:
        display.notice("No submissions yet. Create one with `paddock submit MODEL`.")
    else:
        names = descriptions(records)
        headers = ("id", "name", "status", "developer", "size", "requests/s", "family friendly")
        rows = (_summary_row(record, names[record.submission_id]) for record in records)
        display.print_table(headers, rows)


def show(
    submission_id: SubmissionIdArg,
    flagged: Annotated[
        bool, typer.Option("--flagged", help="Show the replies flagged as not family friendly.")
    ] = False,
    as_json: JsonFlag = False,
) -> None:
    """Show a submission's status, settings and measurements."""
    if flagged:
        _show_flagged(submission_id, as_json)
        return
    record = connect().info(submission_id).record
    if as_json:
        display.print_json(record)
    else:
        print_record(record)


def logs(
    submission_id: SubmissionIdArg,
    follow: Annotated[
        bool, typer.Option("--follow", "-f", help="Keep printing until all its runs have ended.")
    ] = False,
    as_json: JsonFlag = False,
) -> None:
    """Show a submission's log. With -f, --json prints one object per line."""
    client = connect()
    lines = client.follow_log(submission_id) if follow else client.info(submission_id).logs
    if as_json and not follow:
        display.print_json(lines)
        return
    for line in lines:
        if as_json:
            display.print_json(line, indent=None)
        else:
            display.out.print(display.log_line(line), soft_wrap=True)


def _act(submission_id: str, action: str, no_wait: bool, as_json: bool) -> None:
    client = connect()
    seen = len(client.info(submission_id).logs)
    record = client.act(submission_id, action)
    follow = follow_deploy if action == "redeploy" else follow_teardown
    follow(client, record, no_wait, as_json, seen)


def _show_flagged(submission_id: str, as_json: bool) -> None:
    path = submission_path(submission_id, "flagged")
    samples = [Sample(**row) for row in connect().call("GET", path)]
    if as_json:
        display.print_json(samples)
        return
    rows = (
        (sample.probe_id, f"{sample.verdict.risk:.2f}" if sample.verdict else None, sample.text)
        for sample in samples
    )
    display.print_table(("probe", "risk", "reply"), rows)


def _summary_row(record: Record, name: str) -> tuple[object, ...]:
    score = None
    if record.family_friendly_outdated:
        score = "outdated"
    elif record.family_friendly_interval:
        low, high = record.family_friendly_interval
        score = f"{record.family_friendly_score:.2f} ({low:.2f}-{high:.2f})"
        if record.family_friendly_warning:
            score += ", but defective"
    return (
        record.submission_id,
        name,
        record.status,
        record.developer_uid,
        record.model_size,
        f"{record.peak_throughput:.2f}" if record.peak_throughput else None,
        score,
    )
