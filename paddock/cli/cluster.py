"""`paddock cluster` and `paddock doctor`"""

import os
import signal
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from blocks.settings import Settings
from domain.errors import InvalidInput, PaddockError
from paddock.cli import display
from paddock.cli.backup import progress, stopped
from paddock.cli.options import Json
from paddock.local.launcher import bind

if TYPE_CHECKING:
    from services.context import Context

app = typer.Typer(help="Run on Kubernetes.", no_args_is_help=True)


@app.command()
def install(
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only list the steps.")] = False,
) -> None:
    """Set up the ledger, the bucket and Prefect's blocks, pools and deployments. Safe to repeat."""
    context = _cluster()
    from paddock.cluster.install import steps
    from services.runs.dispatch import reaching_prefect

    for step in steps(context):
        if not dry_run:
            with reaching_prefect():
                step.take()
        print(f"{'Would set up' if dry_run else 'Set up'} {step.what}", flush=True)


@app.command()
def import_home(
    home: Annotated[Path, typer.Argument(help="The home of a stopped one-machine platform.")],
) -> None:
    """Copy a one-machine installation's ledger and artifacts to PostgreSQL and S3."""
    from services.backup import home_import

    home, context = home.expanduser().resolve(), _context()
    if not home.is_dir():
        raise InvalidInput(f"{home} is not a folder.", "Check the path.")
    with stopped(home):
        count = home_import.import_home(home, context, progress)
    print(f"Imported {count} submission(s), with their logs, votes, artifacts and keys.")


@app.command()
def api() -> None:
    """Serve the API and the console. The shipped manifests run this."""
    context = _cluster()
    from paddock.api.server import serve

    context.ledger.migrate()
    serve(context, bind(context.settings.host, context.settings.port, "the setting port"))


@app.command()
def workers() -> None:
    """Run a worker for each work pool. The shipped manifests run this, once."""
    context = _cluster()
    from paddock.cluster.workers import serve
    from services.runs.dispatch import reaching_prefect

    signal.signal(signal.SIGTERM, lambda *_: os._exit(0))  # The next one takes over the runs.
    with reaching_prefect():
        serve(context)


def doctor(as_json: Json = False) -> None:
    """Check each thing that the platform depends on, and say how to mend it."""
    from paddock.doctor import examine

    findings = []
    for finding in examine(_context()):
        findings.append(finding)
        if not as_json:
            mark, style = ("ok    ", "green") if finding.ok else ("FAILED", "red")
            line = display.plain(f" {finding.check}: {finding.detail} {finding.remedy}".rstrip())
            display.out.print(f"[{style}]{mark}[/]", line, sep="", soft_wrap=True)
    if as_json:
        display.print_json([finding.model_dump() for finding in findings])
    if failed := [finding.check for finding in findings if not finding.ok]:
        raise PaddockError(f"These need mending: {', '.join(failed)}.")


def _context() -> "Context":
    from services.context import Context

    settings = Settings.load()
    settings.home.mkdir(mode=0o700, parents=True, exist_ok=True)
    return Context.configured(settings)


def _cluster() -> "Context":
    context = _context()
    if not context.on_cluster:
        raise InvalidInput("These settings name no cluster.", "Set namespace: see docs/cluster.md.")
    if not os.getenv("PREFECT_API_URL"):  # Prefect would fall back on a server of its own.
        raise InvalidInput("PREFECT_API_URL is not set.", "Point it at the cluster's Prefect.")
    return context
