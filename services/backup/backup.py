"""Backs up a running installation into a folder, and restores one from it."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

from pydantic import SecretStr

from blocks.host.secret_files import ENCRYPTION_KEY, read_secret, write_secret
from blocks.ledger.copying import write_out
from blocks.settings import Settings
from blocks.store import FolderStore, Store
from domain.errors import Conflict, InvalidInput, StorageError
from domain.submission.lifecycle import Status
from domain.submission.submission import ADMIN, Outcome
from services.backup.copy import LEDGER, Report, context_in, copy_artifacts, move_in
from services.backup.folder import filling, require_complete
from services.context import Context

_SCRATCH = ".restoring-"


class Contents(NamedTuple):
    submissions: int
    artifacts: int
    bare: list[str]  # the submissions whose model or ranker is missing


def back_up(settings: Settings, folder: Path, report: Report) -> Contents:
    live = _existing(settings)
    key = live.ledger.encryption_key
    with _explaining("No backup was made.", folder), filling(folder) as scratch:
        write_secret(folder, ENCRYPTION_KEY, key.get_secret_value())
        copy = _opened(folder, scratch, settings, key)
        copy.ledger.migrate()
        store = _downloading_to(scratch, live.store)
        # Twice, so that a removal can only take what was both built and removed meanwhile.
        copy_artifacts(store, copy.store, report)
        report("copying the ledger")
        copy.ledger.copy_from(live.ledger, {})
        copy_artifacts(store, copy.store, report)
        _forget_lost_checkpoints(copy)
        write_out(scratch / LEDGER, folder / LEDGER)
        return _contents(copy)


def restore(settings: Settings, folder: Path, report: Report) -> Contents:
    """The caller keeps platforms and other restores out of the home."""
    require_complete(folder)
    home, key, own = settings.home, read_secret(folder, ENCRYPTION_KEY), _key(settings)
    assert key
    new = Context.configured(settings.model_copy(update={"encryption_key": own or key}))
    new.ledger.require_empty()
    for leftover in home.glob(f"{_SCRATCH}*"):
        shutil.rmtree(leftover)
    with (
        _explaining("The restore did not finish.", home),
        TemporaryDirectory(prefix=_SCRATCH, dir=home) as scratch,
    ):
        shutil.copyfile(folder / LEDGER, Path(scratch, LEDGER))
        old = _opened(folder, Path(scratch), settings, key)
        old.ledger.migrate()
        _cancel_runs_without_pool(old, new)
        if not own:
            write_secret(home, ENCRYPTION_KEY, key.get_secret_value())
        move_in(old, new, folder, report)
        return _contents(old)


def _key(settings: Settings) -> SecretStr | None:
    return settings.encryption_key or read_secret(settings.home, ENCRYPTION_KEY)


def _existing(settings: Settings) -> Context:
    """Makes no ledger and no key, which would give a backup of nothing, and migrates nothing."""
    nothing = InvalidInput("There is no ledger to back up.", "Check PADDOCK_HOME or database_url.")
    if not (settings.database_url or (settings.home / LEDGER).is_file()):
        raise nothing
    if not _key(settings):
        raise InvalidInput(
            f"{settings.home} holds no {ENCRYPTION_KEY}.", "Set encryption_key to the platform's."
        )
    context = Context.configured(settings)
    found = context.ledger.status()
    if found.version is None:
        raise nothing
    if found.version != found.wanted:
        raise Conflict(
            f"The ledger has version {found.version}, and this Paddock's is {found.wanted}.",
            "Back it up with the Paddock that last ran on it.",
        )
    return context


def _opened(folder: Path, scratch: Path, settings: Settings, key: SecretStr) -> Context:
    """The backup's artifacts, with a working copy of its ledger: to open one is to write to it."""
    return replace(
        context_in(scratch, settings, key), store=context_in(folder, settings, key).store
    )


def _downloading_to(scratch: Path, store: Any) -> Store:
    """On the backup's own disk a download needs only a link, and evicts no cached model."""
    if isinstance(store, FolderStore):
        return store
    elsewhere: Store = store.model_copy(update={"cache": scratch / "models", "cache_gb": 0})
    return elsewhere


def _forget_lost_checkpoints(context: Context) -> None:
    """A training replaces its checkpoint as it goes. Without one it starts over."""
    for training in context.ledger.rankers.all():
        if training.checkpoint and not context.store.manifest(training.checkpoint):
            context.ledger.rankers.update(training.version, checkpoint=None)


def _cancel_runs_without_pool(old: Context, new: Context) -> None:
    """Such as `profile@a6000`, which nothing could take up where there is no such class."""
    runs = old.ledger.runs
    for name, run in runs.open_runs():
        if (pool := run.flow.partition("@")[2]) and pool not in new.slots:
            runs.drop_run(name, run.flow)
            if run.prefect_run_id:
                runs.end_run(run.prefect_run_id, Outcome.CANCELLED, None)


def _contents(context: Context) -> Contents:
    submissions, stored = context.ledger.submissions.visible_to(ADMIN), context.store.stored()
    bare = [
        each.id
        for each in submissions
        if each.plan and each.status in (Status.DEPLOYED, Status.INACTIVE)
        if {key for s in each.plan.replicas for key in (s.model, s.ranker) if key} - stored
    ]
    return Contents(len(submissions), len(stored), bare)


@contextmanager
def _explaining(outcome: str, place: Path) -> Iterator[None]:
    """SQLite and a failed write do not say which disk is full."""
    remedy = f"Check that {place} is writable and that its disk has room, and try again."
    try:
        yield
    except StorageError as error:
        raise StorageError(f"{outcome} {error.cause}", error.remedy or remedy) from error
    except OSError as error:
        cause = ": ".join(str(part) for part in (error.filename, error.strerror or error) if part)
        raise StorageError(f"{outcome} {cause}.", remedy) from error
