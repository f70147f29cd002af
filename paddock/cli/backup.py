"""`paddock backup` and `paddock restore`"""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from filelock import FileLock, Timeout

from blocks.settings import Settings
from domain.errors import Conflict, InvalidInput
from paddock.cli import display
from paddock.local.launcher import LOCK_FILE

if TYPE_CHECKING:
    from services.backup.backup import Contents


def backup(folder: Annotated[Path, typer.Argument(help="A new or empty folder.")]) -> None:
    """Copy the ledger, its encryption key and the artifacts. The platform may keep running."""
    from services.backup.backup import back_up

    folder = folder.expanduser().resolve()
    _summarize("Backed up", back_up(Settings.load(), folder, progress), f"to {folder}")


def restore(folder: Annotated[Path, typer.Argument(help="What `paddock backup` made.")]) -> None:
    """Fill a new home, or an empty database and its bucket, from a backup."""
    from services.backup.backup import restore

    folder, settings = folder.expanduser().resolve(), Settings.load()
    if settings.home.is_relative_to(folder):
        raise InvalidInput(
            f"The home {settings.home} lies in the backup.", "Set PADDOCK_HOME to a new folder."
        )
    settings.home.mkdir(mode=0o700, parents=True, exist_ok=True)
    with stopped(settings.home):
        _summarize("Restored", restore(settings, folder, progress), f"from {folder}")


@contextmanager
def stopped(home: Path) -> Iterator[None]:
    """No platform runs in the home, and none can start."""
    try:
        held = FileLock(home / LOCK_FILE).acquire(timeout=0)
    except Timeout:
        raise Conflict(f"A platform runs in {home}.", "Stop it first.") from None
    with held:
        yield


def progress(line: str) -> None:
    display.say(line, "dim")


def _summarize(done: str, contents: "Contents", where: str) -> None:
    for name in contents.bare:
        display.say(
            f"The backup lacks the model or ranker of {name}, which was no longer in the store. "
            "After a restore, tear it down, or deactivate and redeploy it.",
            "yellow",
        )
    print(
        f"{done} {contents.submissions} submission(s) and {contents.artifacts} artifact(s), "
        f"with the logs, votes and keys, {where}."
    )
