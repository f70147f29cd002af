"""`paddock cluster`"""

import os
import signal
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from domain.errors import InvalidInput
from paddock.cli.backup import lock_home, print_progress
from paddock.cli.options import load_context
from paddock.local.launcher import bind

if TYPE_CHECKING:
    from services.context import Context

app = typer.Typer(help="Install and run the platform on Kubernetes.", no_args_is_help=True)


@app.command()
def install(
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only list the steps.")] = False,
) -> None:
    """Set up the database, the bucket and Prefect's blocks, pools and deployments. Idempotent."""
    context = _cluster_context()
    from paddock.cluster.install import steps
    from services.runs.dispatch import reaching_prefect

    for step in steps(context):
        if not dry_run:
            with reaching_prefect():
                step.apply()
        print(f"{'Would set up' if dry_run else 'Set up'} {step.description}", flush=True)


@app.command()
def import_home(
    home: Annotated[
        Path, typer.Argument(help="The PADDOCK_HOME of a stopped one-machine platform.")
    ],
) -> None:
    """Copy a one-machine installation's database and weights to PostgreSQL and S3."""
    from services.backup import home_import

    home = home.expanduser().resolve()
    context = load_context()
    if not home.is_dir():
        raise InvalidInput(f"{home} is not a folder.", "Check the path.")
    with lock_home(home):
        count = home_import.import_home(home, context, print_progress)
    print(f"Imported {count} submission(s), with their logs, votes, artifacts and keys.")


@app.command()
def api() -> None:
    """Serve the API and the console. The manifests in deploy/ run this."""
    context = _cluster_context()
    from paddock.api.server import serve

    context.ledger.migrate()
    serve(context, bind(context.settings.host, context.settings.port, "the setting port"))


@app.command()
def workers() -> None:
    """Run a Prefect worker for each work pool. The manifests in deploy/ run one copy of this."""
    context = _cluster_context()
    from paddock.cluster.workers import serve
    from services.runs.dispatch import reaching_prefect

    signal.signal(signal.SIGTERM, lambda *_: os._exit(0))  # The next pod takes over the runs.
    with reaching_prefect():
        serve(context)


def _cluster_context() -> "Context":
    context = load_context()
    if not context.on_cluster:
        raise InvalidInput("No cluster is configured.", "Set namespace: see docs/cluster.md.")
    if not os.getenv("PREFECT_API_URL"):  # Without it, Prefect would start a temporary server.
        raise InvalidInput("PREFECT_API_URL is not set.", "Point it at the cluster's Prefect.")
    return context
