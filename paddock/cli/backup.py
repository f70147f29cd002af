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
    """Back up the database, its encryption key and the stored weights. Safe while running."""
    from services.backup.backup import back_up

    folder = folder.expanduser().resolve()
    contents = back_up(Settings.load(), folder, print_progress)
    _summarize("Backed up", contents, f"to {folder}")


def restore(
    folder: Annotated[Path, typer.Argument(help="A folder made by `paddock backup`.")],
) -> None:
    """Restore a backup into a new PADDOCK_HOME, or into an empty database and bucket."""
    from services.backup.backup import restore

    folder = folder.expanduser().resolve()
    settings = Settings.load()
    if settings.home.is_relative_to(folder):
        raise InvalidInput(
            f"The home {settings.home} is inside the backup.", "Set PADDOCK_HOME to a new folder."
        )
    settings.home.mkdir(mode=0o700, parents=True, exist_ok=True)
    with lock_home(settings.home):
        contents = restore(settings, folder, print_progress)
    _summarize("Restored", contents, f"from {folder}")


@contextmanager
def lock_home(home: Path) -> Iterator[None]:
    """Fail if a platform is running in `home`, and keep one from starting meanwhile."""
    try:
        lock = FileLock(home / LOCK_FILE).acquire(timeout=0)
    except Timeout:
        raise Conflict(f"A platform is running in {home}.", "Stop it first.") from None
    with lock:
        yield


def print_progress(line: str) -> None:
    display.notice(line, "dim")


def _summarize(done: str, contents: "Contents", where: str) -> None:
    for name in contents.incomplete:
        display.notice(
            f"The backup lacks the model or ranker of {name}, which was no longer in the store. "
            "After a restore, tear it down, or deactivate and redeploy it.",
            "yellow",
        )
    print(
        f"{done} {contents.submissions} submission(s) and {contents.artifacts} artifact(s), "
        f"with the logs, votes and keys, {where}."
    )
