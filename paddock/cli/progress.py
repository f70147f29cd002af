"""Follows a submission's progress in the terminal."""

import time
from collections.abc import Callable
from datetime import UTC, datetime

from rich.status import Status as Spinner

from domain.errors import PaddockError
from domain.submission.lifecycle import Status
from domain.submission.record import Info, Record
from domain.submission.submission import Outcome
from paddock.cli import display
from paddock.client import Client, submission_path

POLL_SECONDS = 0.7
LINE_SECONDS = 30
CTRL_C_HINT = "Ctrl-C stops watching, but the work continues."


def reporter(spinner: Spinner) -> Callable[[str], None]:
    """Shows progress in the spinner. A log file cannot show that, and gets a line now and then."""
    printed = time.monotonic()

    def report(activity: str) -> None:
        nonlocal printed
        spinner.update(display.plain(activity))
        if not display.err.is_terminal and time.monotonic() - printed >= LINE_SECONDS:
            display.notice(activity)
            printed = time.monotonic()

    return report


def watch(client: Client, submission_id: str, until: Callable[[Info], bool], seen: int = 0) -> Info:
    """Print the log after the first `seen` lines, and the running stages, until `until` is true."""
    with display.err.status("") as status:
        while True:
            info = Info(**client.poll(submission_path(submission_id)))
            for line in info.logs[seen:]:
                display.err.print(display.log_line(line), soft_wrap=True)
            seen = len(info.logs)
            if until(info):
                return info
            status.update(display.plain(_activity(info)))
            time.sleep(POLL_SECONDS)


def follow_deploy(
    client: Client, record: Record, no_wait: bool, as_json: bool, seen: int = 0
) -> None:
    """Wait for the deploy to end, print the status, and raise an error if it failed."""
    name = record.submission_id
    if no_wait:
        _print_status(record, as_json)
        return
    display.notice(f"Following {name}. {CTRL_C_HINT}", "dim")
    record = watch(client, name, left_pending, seen).record
    _print_status(record, as_json)
    if record.status is not Status.DEPLOYED:
        raise PaddockError(str(record.failure or f"{name} was torn down before it was deployed."))
    if record.evaluations:
        display.notice(f"To follow its evaluation: `paddock logs {name} -f`.", "dim")


def follow_teardown(
    client: Client, record: Record, no_wait: bool, as_json: bool, seen: int = 0
) -> None:
    """Wait for the teardown run to end, print the status, and raise an error if it failed."""
    if no_wait:
        _print_status(record, as_json)
        return
    display.notice(f"Following {record.submission_id}. {CTRL_C_HINT}", "dim")
    record = watch(client, record.submission_id, _teardown_ended, seen).record
    _print_status(record, as_json)
    run = record.run("teardown")
    if run and run.failure:
        raise PaddockError(str(run.failure))


def left_pending(info: Info) -> bool:
    return info.status is not Status.PENDING


def _teardown_ended(info: Info) -> bool:
    run = info.run("teardown")
    return run is None or not run.outcome.open


def _print_status(record: Record, as_json: bool) -> None:
    if as_json:
        display.print_json(record)
    else:
        display.print_text(f"{record.submission_id} is {record.status}")


def _activity(info: Info) -> str:
    lines = []
    for stage in info.stages:
        if stage.outcome is Outcome.RUNNING:
            seconds = (datetime.now(UTC) - stage.started).total_seconds()
            lines.append(f"{stage.flow}: {stage.name}, {seconds:.0f} s  {stage.detail}")
    waiting = [run.flow for run in info.runs if run.outcome.open]
    return "\n".join(lines) or f"waiting for {' and '.join(waiting) or 'the platform'}"
