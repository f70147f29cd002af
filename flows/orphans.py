"""Removes what exists although the ledger has no use for it."""

import re
import shutil
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, suppress
from pathlib import Path

from domain.lifecycle import Status
from domain.resources import Kind, State
from domain.slots import Occupant
from flows.teardown import delete
from flows.world import World

# Whatever has another name is somebody else's.
_KEY = re.compile(rf"({'|'.join(Kind)})-[0-9a-f]{{24}}")
_OF_TRAINING = re.compile(r"(checkpoint-)?reward-v\d+(-\d+)?")
PARTIAL_SECONDS = 3600


def remove_orphans(
    world: World, guard: Callable[[str], AbstractContextManager[None]]
) -> Iterator[str]:
    """Gives the name of each thing as it goes. For one that is busy, `guard` gets `Cancelled`."""
    ledger = world.ledger
    if not ledger.submissions.owners():  # It may be the wrong ledger, or about to be restored.
        return
    world.store.adopt(world.installation)
    stored, workshops = world.store.stored(), _names(world.workshop(""))
    found = {*world.runtime.names(), *world.children.names(), *_names(world.hub.cache)}
    found |= stored | workshops | _slots(world) | set(ledger.claims.condemned())
    awaited = {
        key
        for name, run in ledger.journal.open_runs()
        if run.flow == "teardown"
        for key in ledger.claims.left_by(name)
    }
    trainings = ledger.rankers.all()
    training = any(each.outcome.open for each in trainings)  # It stores its ranker unclaimed.
    trained = {each.part.artifact for each in trainings if each.part}

    for key in sorted(filter(_KEY.fullmatch, found - awaited), key=Kind.order):
        with guard(key), ledger.locks.hold_if_free(key, "reconcile"):
            spared = Kind.of(key) is Kind.ARTIFACT and (training or key in trained)
            if not spared and _is_orphan(world, key, found=key in stored | workshops):
                delete(world, key)
                ledger.claims.forget(key)
                yield key
            elif key in workshops:
                shutil.rmtree(world.workshop(key), ignore_errors=True)
    if not training:
        kept = {each.checkpoint for each in trainings}
        for key in filter(_OF_TRAINING.fullmatch, (stored | workshops) - kept):
            world.remove_artifact(key)
            yield key
    yield from _remove_partial_files(world.settings.home)


def _is_orphan(world: World, key: str, found: bool) -> bool:
    """Nobody holds its lock, so nobody builds, starts or measures it."""
    claims = world.ledger.claims
    resource = claims.resource(key)
    if resource is None or resource.state is State.DELETING:
        return True
    match Kind.of(key):
        case Kind.REPLICA:
            return key not in _slots(world) and key in world.runtime.names()
        case Kind.PROFILE:
            return key in world.children.names()
        case Kind.ARTIFACT if resource.state is not State.READY:  # half made, and given up
            return found and not claims.claimants(key, Status.PENDING)
    return False


def _slots(world: World) -> set[str]:
    holders = (each for name in world.slots for each in world.ledger.slots.of(name)[0])
    return {each.name for each in holders if each.occupant is not Occupant.JOB or each.users}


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
