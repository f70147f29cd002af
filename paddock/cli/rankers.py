"""`paddock train-reward`, `rankers` and `rescore`"""

import time
from pathlib import Path
from typing import Annotated

import typer

from domain.errors import InvalidInput, PaddockError
from domain.evaluation.reward_training import Training
from paddock.cli import display
from paddock.cli.options import Json, NoWait, connect, read_input
from paddock.cli.progress import POLL_SECONDS, watch
from paddock.client import Client


def train_reward(
    file: Annotated[
        Path | None,
        typer.Argument(metavar="FILE", help="Preferences. By default, the arena's votes."),
    ] = None,
    resume: Annotated[
        int | None, typer.Option(metavar="VERSION", help="Go on with a training that failed.")
    ] = None,
    no_wait: NoWait = False,
    as_json: Json = False,
) -> None:
    """Train a ranker on votes. It becomes the default if it is clearly better (admins only)."""
    content = read_input(file) if file else b""
    if file and (resume or not content):
        raise InvalidInput(
            "A training resumes on its own votes." if resume else f"{file} is empty."
        )
    client, path = connect(), f"/rankers/{resume}/resume" if resume else "/rankers"
    training = Training(**client.call("POST", path, content, name=str(file)))
    if not no_wait:
        display.say(f"Following {training.name}. Ctrl-C stops the watching, not the work.", "dim")
    with display.err.status("") as status:
        while training.outcome.open and not no_wait:
            status.update(display.plain(training.detail or "waiting for the run to start"))
            time.sleep(POLL_SECONDS)
            [training] = (each for each in _trainings(client) if each.version == training.version)
    if training.failure:
        raise PaddockError(str(training.failure), f"To go on: --resume {training.version}.")
    if as_json:
        display.print_json(training)
    elif report := training.report:
        names = (training.name, report.default_name, "the longer reply wins")
        rows = zip(names, (report.trained, report.default, report.longer), strict=True)
        display.print_table(("ranker", "held-out accuracy (95% interval)"), rows)
        print(f"\nOn {report.held_out:,} votes in {report.held_out_conversations:,} conversations.")
        print(
            f"Not promoted: {report.rejection_reason}."
            if report.rejection_reason
            else "New submissions get it."
        )
    else:
        print(f"{training.name} is {training.outcome}")


def rankers(
    rollback: Annotated[
        bool, typer.Option("--rollback", help="First go back to the default before this one.")
    ] = False,
    as_json: Json = False,
) -> None:
    """List the trained rankers, and say which ranker new submissions get."""
    client = connect()
    if rollback:
        client.call("POST", "/rankers/rollback")
    listed = client.call("GET", "/rankers")
    if as_json:
        display.print_json(listed)
        return
    rows = (
        (
            t.name,
            "promoted" if t.promoted else t.outcome,
            t.report and t.report.trained,
            t.failure or t.detail,
        )
        for t in (Training(**each) for each in listed["trainings"])
    )
    display.print_table(("id", "state", "held-out accuracy", "note"), rows)
    display.out.print(display.plain(f"New submissions get: {listed['default']}"))


def rescore(
    probes: Annotated[
        Path | None, typer.Option(metavar="FILE", help="First switch to these conversations.")
    ] = None,
    built_in: Annotated[
        bool, typer.Option("--built-in-probes", help="First switch back to Paddock's own.")
    ] = False,
    no_wait: NoWait = False,
    as_json: Json = False,
) -> None:
    """Bring every family-friendly score to the present classifier and probes (admins only)."""
    if probes and built_in:
        raise InvalidInput("Give --probes or --built-in-probes, not both.")
    client = connect()
    if probes:
        client.call("PUT", "/probes", read_input(probes), name=str(probes))
    if built_in:
        client.call("DELETE", "/probes")
    result, failures = client.call("POST", "/rescore"), []
    for name in () if no_wait else result["started"]:
        info = watch(client, name, lambda info: info.settled, len(client.info(name).logs))
        failures += [
            f"{name}: {run.failure}" for run in info.runs if run.flow == "score" and run.failure
        ]
    if as_json:
        display.print_json(result)
    else:
        done = f"{'Rescoring' if no_wait else 'Rescored'} {len(result['started']) - len(failures)}"
        display.out.print(display.plain(f"{done} by {result['method']}."), soft_wrap=True)
    if result["left"]:
        display.say(
            f"These need new replies, and are not deployed: {', '.join(result['left'])}", "yellow"
        )
    if failures:
        raise PaddockError(failures[0])


def _trainings(client: Client) -> list[Training]:
    return [Training(**each) for each in client.poll("/rankers", limit=500)["trainings"]]
