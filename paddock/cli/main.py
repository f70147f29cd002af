"""The commands, and how their errors reach the user."""

import os
import sys

import typer

from domain.errors import explain
from paddock import telemetry
from paddock.cli import (
    arena,
    backup,
    chat,
    classify,
    cluster,
    judging,
    keys,
    own_models,
    platform,
    quantize,
    rankers,
    submissions,
)
from paddock.cli.display import say

app = typer.Typer(
    help="A self-hosted arena for chat models.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)

for panel, commands in {
    "The platform": (
        platform.run,
        platform.up,
        platform.sign_in,
        platform.slots,
        cluster.doctor,
        backup.backup,
        backup.restore,
    ),
    "Submissions": (
        submissions.submit,
        submissions.blend,
        submissions.list_,
        submissions.show,
        submissions.logs,
        chat.chat,
        submissions.deactivate,
        submissions.redeploy,
        submissions.resubmit,
        submissions.evaluate,
        submissions.teardown,
    ),
    "The arena": (
        arena.leaderboard,
        judging.judge,
        judging.compare,
        arena.export,
        arena.import_votes,
        arena.pin,
        rankers.train_reward,
        rankers.rankers,
        rankers.rescore,
    ),
    "Without a platform": (
        quantize.quantize,
        classify.classify,
        arena.rate,
        own_models.fetch_models,
    ),
}.items():
    for command in commands:
        name = command.__name__.rstrip("_").replace("_", "-")
        app.command(name, rich_help_panel=panel)(command)
app.add_typer(cluster.app, name="cluster", rich_help_panel="The platform")
app.add_typer(keys.app, name="keys", rich_help_panel="The platform")


def main() -> None:
    os.environ.update(telemetry.OFF)
    try:
        app(prog_name="paddock")
    except Exception as error:
        if os.getenv("PADDOCK_DEBUG"):
            raise
        say(f"Error: {explain(error)}", "red")
        sys.exit(1)
