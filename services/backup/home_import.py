"""Moves a one-machine installation's data to PostgreSQL and S3. The old home stays as it is."""

from pathlib import Path

from blocks.downloads import Report
from domain.errors import Conflict, InvalidInput
from services.backup.copy import LEDGER, context_in, copy_installation
from services.context import Context


def import_home(home: Path, new: Context, report: Report) -> int:
    """Return the number of submissions."""
    if not (new.settings.database_url and new.settings.s3_bucket):
        raise InvalidInput("There is nowhere to import to.", "Set database_url and s3_bucket.")
    if not (home / LEDGER).is_file():
        raise InvalidInput(f"{home} holds no {LEDGER}.", "Name the home of a Paddock platform.")
    old = context_in(home, new.settings)
    old.ledger.migrate()
    if unfinished := old.ledger.runs.open_runs():
        name, run = unfinished[0]
        raise Conflict(
            f"{name} has an unfinished {run.flow} run.", "Start that platform, and let it finish."
        )
    return copy_installation(old, new, home, report)
