"""Moves a one-machine installation's data to PostgreSQL and S3. The old home stays as it is."""

from pathlib import Path

from domain.errors import Conflict, InvalidInput
from services.backup.copy import LEDGER, Report, context_in, move_in
from services.context import Context


def import_home(home: Path, new: Context, report: Report) -> int:
    """Gives the number of submissions."""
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
    return move_in(old, new, home, report)
