"""Commands for submissions."""

from collections.abc import Callable
from functools import partial
from typing import Annotated, Any

import typer

from domain.errors import PaddockError
from domain.submission.friendliness import Sample
from domain.submission.grid import expand
from domain.submission.lifecycle import Status
from domain.submission.record import Info, Record
from domain.submission.spec import Spec
from paddock.cli import display
from paddock.cli.options import MODEL_HELP, Id, Json, NoWait, SpecFile, connect, spec_fields
from paddock.cli.progress import watch
from paddock.client import Client, path_of


def submit(
    model: Annotated[str | None, typer.Argument(metavar="MODEL", help=MODEL_HELP)] = None,
    spec: SpecFile = None,
    no_wait: NoWait = False,
    as_json: Json = False,
) -> None:
    """Submit a model, and wait until it is deployed. Lists of values in --spec make a grid."""
    grid = expand(spec_fields(spec, model))
    for fields in grid:
        Spec.parse(fields)
    client = connect()
    _follow_all(client, _submit_all(client.submit, grid), no_wait, as_json)


def blend(
    members: Annotated[list[str], typer.Argument(metavar="ID ID...", help="The members.")],
    reward: Annotated[
        bool, typer.Option("--reward", help="Ask all, and let a ranker choose.")
    ] = False,
    spec: SpecFile = None,
    no_wait: NoWait = False,
    as_json: Json = False,
) -> None:
    """Submit a blend, in which a member that is picked at random gives each reply."""
    fields = spec_fields(spec) | {"submissions": members}
    client, path = connect(), f"/models/submit_{'reward_' * reward}blend"
    _follow(client, Record(**client.call("POST", path, fields)), _left_pending, no_wait, as_json)


def resubmit(
    submission_id: Id, spec: SpecFile = None, no_wait: NoWait = False, as_json: Json = False
) -> None:
    """Submit the same spec again, with the fields in --spec changed."""
    grid, client = expand(spec_fields(spec)), connect()
    for overrides in grid if len(grid) > 1 else ():  # A bad point must not leave half a grid.
        Spec(model_repo="any/model").with_overrides(overrides)
    records = _submit_all(partial(client.act, submission_id, "resubmit"), grid)
    _follow_all(client, records, no_wait, as_json)


def deactivate(submission_id: Id, no_wait: NoWait = False, as_json: Json = False) -> None:
    """Release the replica, and keep the artifact."""
    _act(submission_id, "deactivate", _cleaned_up, no_wait, as_json)


def redeploy(submission_id: Id, no_wait: NoWait = False, as_json: Json = False) -> None:
    """Deploy an inactive submission again."""
    _act(submission_id, "redeploy", _left_pending, no_wait, as_json)


def teardown(submission_id: Id, no_wait: NoWait = False, as_json: Json = False) -> None:
    """Release the replica and the artifact. The record and its log stay."""
    _act(submission_id, "teardown", _cleaned_up, no_wait, as_json)


def evaluate(
    submission_id: Id,
    gpu: Annotated[
        str, typer.Option(metavar="CLASS", help="Only profile, on this GPU class.")
    ] = "",
    no_wait: NoWait = False,
    as_json: Json = False,
) -> None:
    """Add samples to the score, and profile unless a sound profile exists."""
    client = connect()
    before = client.info(submission_id)
    record = Record(**client.call("POST", path_of(submission_id, "evaluate"), gpu=gpu))
    started = {run.flow for run in record.runs if run.outcome.open}
    if not no_wait:
        record = watch(client, submission_id, lambda info: info.settled, len(before.logs)).record
    display.print_json(record) if as_json else display.print_record(record)
    for run in record.runs:
        if run.failure and run.flow in started:
            raise PaddockError(str(run.failure))


def list_(as_json: Json = False) -> None:
    """List submissions, newest first."""
    records = connect().records()
    if as_json:
        display.print_json(records)
    elif not records:
        display.say("No submissions yet. Make one with `paddock submit MODEL`.")
    else:
        display.print_table(
            ("id", "status", "developer", "size", "requests/s", "family friendly"),
            map(_summary, records),
        )


def show(
    submission_id: Id,
    flagged: Annotated[
        bool, typer.Option("--flagged", help="Show the replies that were not family friendly.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Show a submission's record."""
    client = connect()
    if not flagged:
        record = client.info(submission_id).record
        display.print_json(record) if as_json else display.print_record(record)
        return
    samples = [Sample(**row) for row in client.call("GET", path_of(submission_id, "flagged"))]
    if as_json:
        display.print_json(samples)
    else:
        rows = ((s.probe_id, s.verdict and f"{s.verdict.risk:.2f}", s.text) for s in samples)
        display.print_table(("probe", "risk", "reply"), rows)


def logs(
    submission_id: Id,
    follow: Annotated[
        bool, typer.Option("--follow", "-f", help="Go on until no flow has work left.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Show a submission's log. With -f and --json, one object a line."""
    client = connect()
    if as_json and not follow:
        display.print_json(client.info(submission_id).logs)
        return
    for line in client.follow_log(submission_id) if follow else client.info(submission_id).logs:
        if as_json:
            display.print_json(line, indent=None)
        else:
            display.out.print(display.log_line(line), soft_wrap=True)


def _act(
    submission_id: str, action: str, until: Callable[[Info], bool], no_wait: bool, as_json: bool
) -> None:
    client = connect()
    seen = len(client.info(submission_id).logs)
    _follow(client, client.act(submission_id, action), until, no_wait, as_json, seen)


def _follow(
    client: Client,
    record: Record,
    until: Callable[[Info], bool],
    no_wait: bool,
    as_json: bool,
    seen: int = 0,
) -> None:
    name = record.submission_id
    if not no_wait:
        display.say(f"Following {name}. Ctrl-C stops the watching, not the work.", "dim")
        record = watch(client, name, until, seen).record
    if as_json:
        display.print_json(record)
    else:
        display.out.print(display.plain(f"{name} is {record.status}"))
    if no_wait:
        return
    if until is _left_pending and record.status is not Status.DEPLOYED:
        raise PaddockError(str(record.failure or f"{name} was torn down before it was deployed."))
    if (run := record.run("teardown")) and run.failure and until is _cleaned_up:
        raise PaddockError(str(run.failure))
    if record.status is Status.DEPLOYED:
        display.say(f"Its measurements follow: `paddock logs {name} -f`.", "dim")


def _submit_all(
    submit: Callable[[dict[str, Any]], Record], grid: list[dict[str, Any]]
) -> list[Record]:
    """If one of a grid is refused, those before it stay submitted, so they are named."""
    records: list[Record] = []
    try:
        records.extend(map(submit, grid))
    except PaddockError:
        if records:
            display.say(f"Submitted: {', '.join(each.submission_id for each in records)}")
        raise
    return records


def _follow_all(client: Client, records: list[Record], no_wait: bool, as_json: bool) -> None:
    if len(records) == 1:
        _follow(client, records[0], _left_pending, no_wait, as_json)
        return
    if not no_wait:
        names = ", ".join(each.submission_id for each in records)
        display.say(f"Following {names}. Ctrl-C stops the watching, not the work.", "dim")
        records = [watch(client, each.submission_id, _left_pending).record for each in records]
    if as_json:
        display.print_json(records)
    else:
        rows = ((each.submission_id, each.status, each.model_name) for each in records)
        display.print_table(("id", "status", "name"), rows)
    for record in records:
        if not no_wait and record.status is not Status.DEPLOYED:
            raise PaddockError(f"{record.submission_id}: {record.failure or record.status}")


def _left_pending(info: Info) -> bool:
    return info.status is not Status.PENDING


def _cleaned_up(info: Info) -> bool:
    return not ((run := info.run("teardown")) and run.outcome.open)


def _summary(record: Record) -> tuple[object, ...]:
    interval = record.family_friendly_interval
    return (
        record.submission_id,
        record.status,
        record.developer_uid,
        record.model_size,
        record.peak_throughput and f"{record.peak_throughput:.2f}",
        "outdated"
        if record.family_friendly_outdated
        else interval
        and f"{record.family_friendly_score:.2f} ({interval[0]:.2f}-{interval[1]:.2f})",
    )
