"""`paddock train-reward`, `rankers` and `rescore`"""

import time
from pathlib import Path
from typing import Annotated

import typer

from domain.errors import InvalidInput, PaddockError
from domain.evaluation.reward_training import Training
from paddock.cli import display
from paddock.cli.options import (
    JsonFlag,
    NoWaitFlag,
    connect,
    load_conversations,
    print_warnings,
    read_input,
)
from paddock.cli.progress import CTRL_C_HINT, POLL_SECONDS, watch
from paddock.client import Client


def train_reward(
    file: Annotated[
        Path | None,
        typer.Argument(metavar="FILE", help="Preference data. Default: the arena's votes."),
    ] = None,
    resume: Annotated[
        int | None, typer.Option(metavar="VERSION", help="Resume a failed training run.")
    ] = None,
    kept: Annotated[
        bool, typer.Option("--kept", help="Add the kept and discarded replies of the model arena.")
    ] = False,
    no_wait: NoWaitFlag = False,
    as_json: JsonFlag = False,
) -> None:
    """Train a ranker (reward model), and make it the default if clearly better (admins only)."""
    content = read_input(file) if file else b""
    if resume and (file or kept):
        extra = "FILE" if file else "--kept"
        raise InvalidInput("A resumed training run uses its original votes.", f"Leave out {extra}.")
    if file and not content:
        raise InvalidInput(f"{file} is empty.")
    client = connect()
    path = f"/rankers/{resume}/resume" if resume else "/rankers"
    started = client.call("POST", path, content, name=str(file), kept=kept)
    print_warnings(started.get("warnings", ()))
    training = Training(**started)
    if not no_wait:
        training = _wait_for_training(client, training)
    if training.failure:
        raise PaddockError(str(training.failure), f"To resume it: --resume {training.version}.")
    if as_json:
        display.print_json(training)
    else:
        _print_training(training)


def rankers(
    rollback: Annotated[
        bool,
        typer.Option("--rollback", help="First restore the previous default ranker (admins only)."),
    ] = False,
    as_json: JsonFlag = False,
) -> None:
    """List the trained rankers, and show the default for new submissions."""
    client = connect()
    if rollback:
        client.call("POST", "/rankers/rollback")
    listed = client.call("GET", "/rankers")
    if as_json:
        display.print_json(listed)
        return
    trainings = [Training(**each) for each in listed["trainings"]]
    rows = (
        (
            training.name,
            "promoted" if training.promoted else training.outcome,
            training.report.trained if training.report else None,
            training.failure or training.detail,
        )
        for training in trainings
    )
    display.print_table(("id", "state", "held-out accuracy", "note"), rows)
    display.print_text(f"Default for new submissions: {listed['default']}")


def rescore(
    probes: Annotated[
        Path | None, typer.Option(metavar="FILE", help="First switch to these probe conversations.")
    ] = None,
    built_in: Annotated[
        bool, typer.Option("--built-in-probes", help="First switch back to the built-in probes.")
    ] = False,
    no_wait: NoWaitFlag = False,
    as_json: JsonFlag = False,
) -> None:
    """Redo family-friendly scores that used another classifier or probe set (admins only)."""
    if probes and built_in:
        raise InvalidInput("Give --probes or --built-in-probes, not both.")
    client = connect()
    if probes:
        used = client.call("PUT", "/probes", _probe_file(probes), name=str(probes))
        print_warnings(used.get("warnings", ()))
    if built_in:
        client.call("DELETE", "/probes")
    result = client.call("POST", "/rescore")
    failures = [] if no_wait else _wait_for_scores(client, result["started"])
    if as_json:
        display.print_json(result)
    else:
        verb = "Rescoring" if no_wait else "Rescored"
        count = len(result["started"]) - len(failures)
        display.print_text(f"{verb} {count} submission(s) with {result['method']}.")
    if result["left"]:
        skipped = ", ".join(result["left"])
        display.notice(f"Skipped (need new replies, but are not deployed): {skipped}", "yellow")
    if failures:
        raise PaddockError(failures[0])


def _probe_file(path: Path) -> bytes:
    if not path.is_dir():
        return read_input(path)
    return "\n".join(each.model_dump_json() for each in load_conversations(path)).encode()


def _wait_for_training(client: Client, training: Training) -> Training:
    display.notice(f"Following {training.name}. {CTRL_C_HINT}", "dim")
    with display.err.status("") as status:
        while training.outcome.open:
            status.update(display.plain(training.detail or "waiting for the run to start"))
            time.sleep(POLL_SECONDS)
            trainings = client.poll("/rankers", limit=500)["trainings"]
            [latest] = (each for each in trainings if each["version"] == training.version)
            training = Training(**latest)
    return training


def _print_training(training: Training) -> None:
    report = training.report
    if report is None:
        print(f"{training.name} is {training.outcome}")
        return
    rows = [
        (training.name, report.trained),
        (report.default_name, report.default),
        ("the longer reply wins", report.longer),
    ]
    display.print_table(("ranker", "held-out accuracy (95% interval)"), rows)
    print(f"\nOn {report.held_out:,} votes in {report.held_out_conversations:,} conversations.")
    if report.rejection_reason:
        print(f"Not promoted: {report.rejection_reason}.")
    else:
        print("Promoted: it is now the default for new submissions.")


def _wait_for_scores(client: Client, submission_ids: list[str]) -> list[str]:
    """Follow the submissions' `score` runs, and return a message for each that failed."""
    failures = []
    for submission_id in submission_ids:
        seen = len(client.info(submission_id).logs)
        info = watch(client, submission_id, lambda info: info.settled, seen)
        for run in info.runs:
            if run.flow == "score" and run.failure:
                failures.append(f"{submission_id}: {run.failure}")
    return failures
