"""Finds and removes orphans: files, replicas and slots that the ledger no longer needs."""

import re
import shutil
import time
from contextlib import suppress
from pathlib import Path

from domain.deployment.resources import Kind, State
from domain.submission.lifecycle import Status
from services.context import Context
from services.submissions.cleanup import delete_resource, trained_artifacts

# Only these names are Paddock's. Nothing else is touched.
_KEY = re.compile(rf"({'|'.join(Kind)})-[0-9a-f]{{24}}")
_TRAINING_FILES = re.compile(r"(checkpoint-)?reward-v\d+(-\d+)?")
PARTIAL_SECONDS = 3600  # the age at which a temporary file counts as abandoned


def find_orphans(context: Context) -> list[str]:
    """The orphans' keys, in deletion order. This takes no lock and removes nothing."""
    ledger = context.ledger
    if not ledger.submissions.last_transition():
        return []  # An empty ledger may be the wrong one, or be about to be restored.
    context.store.mark_owner(context.installation)
    inventory = _Inventory(context)
    skipped = ledger.locks.held()
    for submission_id, run in ledger.runs.open_runs():
        if run.flow == "teardown":
            skipped.update(ledger.claims.released_by(submission_id))
    keys = sorted(filter(_KEY.fullmatch, inventory.found - skipped), key=Kind.order)
    return [*filter(inventory.has_leftovers, keys), *inventory.old_training_files]


def remove_orphan(context: Context, key: str) -> bool:
    """Return whether it was still an orphan. Raises `Cancelled` if its lock is held."""
    with context.ledger.locks.hold_if_free(key, "reconcile"):
        inventory = _Inventory(context)  # Under the lock, nobody builds, starts or profiles it.
        if key in inventory.old_training_files:
            context.remove_artifact(key)
        elif not (_KEY.fullmatch(key) and inventory.has_leftovers(key)):
            return False
        elif inventory.is_orphan(key):
            delete_resource(context, key)
        else:
            shutil.rmtree(context.build_folder(key), ignore_errors=True)
    return True


def remove_partial_files(home: Path) -> list[str]:
    """Remove the temporary files of atomic writes whose process was killed."""
    removed = []
    for folder in ("", "services/", "replicas/", "artifacts/*/", "sources/*/", "sources/*/*/"):
        for path in home.glob(f"{folder}.*.partial"):
            with suppress(FileNotFoundError):
                if time.time() - path.lstat().st_ctime > PARTIAL_SECONDS:
                    path.unlink()
                    removed.append(str(path.relative_to(home)))
    return removed


class _Inventory:
    """Lists resources before reading claims, so that a new resource never looks unclaimed."""

    def __init__(self, context: Context) -> None:
        self._claims = context.ledger.claims
        self._build_folders = _names(context.build_folder(""))
        self._files = context.store.stored() | self._build_folders
        self._replicas = set(context.runtime.names())
        self._children = set(context.child_runtime.names())
        downloads = _names(context.hub.cache)
        self._slots = _slot_holders(context)
        self._states = self._claims.states()
        deleting = {key for key, state in self._states.items() if state is State.DELETING}
        self.found = self._files | self._replicas | self._children | self._slots
        self.found |= downloads | deleting

        trainings = context.ledger.rankers.all()
        self._is_training = any(training.outcome.open for training in trainings)
        self._trained = trained_artifacts(context)
        checkpoints = {training.checkpoint for training in trainings}
        unused = set() if self._is_training else self._files - checkpoints
        self.old_training_files = sorted(filter(_TRAINING_FILES.fullmatch, unused))

    def has_leftovers(self, key: str) -> bool:
        """An unfinished artifact keeps its build folder, so that the build can resume."""
        finished = key in self._build_folders and self._states.get(key) is State.READY
        return finished or self.is_orphan(key)

    def is_orphan(self, key: str) -> bool:
        kind = Kind.of(key)
        state = self._states.get(key)
        if kind is Kind.ARTIFACT and (self._is_training or key in self._trained):
            return False  # A training stores its ranker without a claim.
        if state in (None, State.DELETING):
            return True
        match kind:
            case Kind.REPLICA:
                return key in self._replicas and key not in self._slots
            case Kind.PROFILE:
                return key in self._children
            case Kind.ARTIFACT if state is not State.READY:  # an abandoned build
                return key in self._files and not self._claims.claimants(key, Status.PENDING)
        return False


def _slot_holders(context: Context) -> set[str]:
    names: set[str] = set()
    for gpu_class in context.slots:
        holders, _ = context.ledger.slots.of(gpu_class)
        names.update(holder.name for holder in holders)
    return names


def _names(folder: Path) -> set[str]:
    return {path.name for path in folder.glob("*")}
