"""Removes what exists although the ledger has no use for it."""

import re
import shutil
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, suppress
from pathlib import Path

from domain.deployment.resources import Kind, State
from domain.submission.lifecycle import Status
from flows.teardown import delete
from services.context import Context

# Whatever has another name is somebody else's.
_KEY = re.compile(rf"({'|'.join(Kind)})-[0-9a-f]{{24}}")
_OF_TRAINING = re.compile(r"(checkpoint-)?reward-v\d+(-\d+)?")
PARTIAL_SECONDS = 3600


def find_orphans(context: Context) -> list[str]:
    """Their keys, in the order of deletion. It takes no lock, and changes nothing."""
    ledger = context.ledger
    if not ledger.submissions.last_transition():  # It may be the wrong one, or await a restore.
        return []
    context.store.mark_owner(context.installation)
    inventory, busy = _Inventory(context), ledger.locks.held()
    awaited = {
        key
        for name, run in ledger.runs.open_runs()
        if run.flow == "teardown"
        for key in ledger.claims.released_by(name)
    }
    keys = sorted(filter(_KEY.fullmatch, inventory.found - awaited - busy), key=Kind.order)
    return [*filter(inventory.has_leftovers, keys), *inventory.of_old_trainings]


def remove_orphans(
    context: Context, guard: Callable[[str], AbstractContextManager[None]]
) -> Iterator[str]:
    """Gives the name of each thing as it goes. For one that is busy, `guard` gets `Cancelled`."""
    for key in find_orphans(context):
        with guard(key), context.ledger.locks.hold_if_free(key, "reconcile"):
            inventory = _Inventory(context)  # Nobody builds, starts or measures it now.
            if key in inventory.of_old_trainings:
                context.remove_artifact(key)
            elif not (_KEY.fullmatch(key) and inventory.has_leftovers(key)):
                continue
            elif inventory.is_orphan(key):
                delete(context, key)
                context.ledger.claims.forget(key)
            else:
                shutil.rmtree(context.build_folder(key), ignore_errors=True)
            yield key
    yield from _remove_partial_files(context.settings.home)


class _Inventory:
    """What exists, and then what the ledger says: a thing is claimed before it is made."""

    def __init__(self, context: Context) -> None:
        self._claims = claims = context.ledger.claims
        self._workshops = _names(context.build_folder(""))
        self._files = context.store.stored() | self._workshops
        self._replicas, self._children = (
            set(context.runtime.names()),
            set(context.child_runtime.names()),
        )
        downloads = _names(context.hub.cache)
        self._slots = _slots(context)
        self._states = claims.states()
        condemned = {key for key, state in self._states.items() if state is State.DELETING}
        self.found = self._files | self._replicas | self._children | self._slots
        self.found |= downloads | condemned

        trainings = context.ledger.rankers.all()
        self._training = any(each.outcome.open for each in trainings)
        self._trained = {each.part.artifact for each in trainings if each.part}
        unused = set() if self._training else self._files - {each.checkpoint for each in trainings}
        self.of_old_trainings = sorted(filter(_OF_TRAINING.fullmatch, unused))

    def has_leftovers(self, key: str) -> bool:
        """The build folder of an artifact that is still wanted stays, for the build to resume."""
        finished = key in self._workshops and self._states.get(key) is State.READY
        return finished or self.is_orphan(key)

    def is_orphan(self, key: str) -> bool:
        kind, state = Kind.of(key), self._states.get(key)
        if kind is Kind.ARTIFACT and (self._training or key in self._trained):
            return False  # A training stores its ranker unclaimed.
        if state in (None, State.DELETING):
            return True
        match kind:
            case Kind.REPLICA:
                return key in self._replicas and key not in self._slots
            case Kind.PROFILE:
                return key in self._children
            case Kind.ARTIFACT if state is not State.READY:  # half made, and given up
                return key in self._files and not self._claims.claimants(key, Status.PENDING)
        return False


def _slots(context: Context) -> set[str]:
    return {each.name for name in context.slots for each in context.ledger.slots.of(name)[0]}


def _names(folder: Path) -> set[str]:
    return {path.name for path in folder.glob("*")}


def _remove_partial_files(home: Path) -> Iterable[str]:
    """A writer that is killed leaves one beside the file that it meant to replace."""
    for place in ("", "services/", "replicas/", "artifacts/*/", "sources/*/", "sources/*/*/"):
        for path in home.glob(f"{place}.*.partial"):
            with suppress(FileNotFoundError):
                if time.time() - path.lstat().st_ctime > PARTIAL_SECONDS:
                    path.unlink()
                    yield str(path.relative_to(home))
