"""The `paddock` entry point: registers the commands, and prints errors without a traceback."""

import os
import sys
from importlib.metadata import version
from typing import Annotated

import typer

from domain.errors import explain
from domain.gc_tuning import skip_full_collections
from paddock import telemetry
from paddock.cli import (
    arena,
    backup,
    chat,
    cluster,
    display,
    judging,
    keys,
    platform,
    rankers,
    shipping,
    submissions,
    submit,
)
from paddock.cli.standalone import classify, diagnose, own_models, prompt, quantize
from paddock.cli.voting import review, voters, votes

# The sections of `paddock --help`. A command is named after its function.
COMMANDS = {
    "Platform": (
        platform.run,
        platform.up,
        platform.sign_in,
        platform.slots,
        platform.doctor,
        backup.backup,
        backup.restore,
    ),
    "Submissions": (
        submit.submit,
        submit.submit_endpoint,
        submit.blend,
        submissions.list_,
        submissions.show,
        submissions.logs,
        chat.chat,
        submissions.deactivate,
        submissions.redeploy,
        submit.resubmit,
        submissions.evaluate,
        submissions.teardown,
    ),
    "Arena": (
        arena.leaderboard,
        judging.judge,
        judging.compare,
        review.review,
        review.reviews,
        votes.export,
        votes.import_votes,
        arena.pin,
        rankers.train_reward,
        rankers.rankers,
        rankers.rescore,
    ),
    "Shipping": (shipping.alias, shipping.package),
    "Standalone (no running platform needed)": (
        prompt.prompt,
        quantize.quantize,
        classify.classify,
        diagnose.diagnose,
        votes.rate,
        own_models.fetch_models,
    ),
}

app = typer.Typer(
    help="A self-hosted arena for chat models.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for section, commands in COMMANDS.items():
    for command in commands:
        name = command.__name__.rstrip("_").replace("_", "-")
        app.command(name, rich_help_panel=section)(command)
app.add_typer(cluster.app, name="cluster", rich_help_panel="Platform")
app.add_typer(keys.app, name="keys", rich_help_panel="Platform")
app.add_typer(voters.voters_app, name="voters", rich_help_panel="Arena")
app.add_typer(voters.imports_app, name="imports", rich_help_panel="Arena")


def _print_version(requested: bool) -> None:
    if requested:
        print(f"paddock {version('paddock')}")
        raise typer.Exit


@app.callback()
def _global_options(
    show_version: Annotated[
        bool,
        typer.Option(
            "--version", help="Print the version and exit.", callback=_print_version, is_eager=True
        ),
    ] = False,
) -> None:
    pass


def main() -> None:
    skip_full_collections()
    os.environ.update(telemetry.OFF)
    try:
        app(prog_name="paddock")
    except Exception as error:
        if os.getenv("PADDOCK_DEBUG"):
            raise
        display.notice(f"Error: {explain(error)}", "red")
        sys.exit(1)
