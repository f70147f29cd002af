"""Picks the two submissions of each battle, at a cost that does not grow with their number."""

import threading
from collections.abc import Mapping, Sequence
from contextlib import suppress
from datetime import UTC, datetime

from numpy.random import default_rng

from domain.arena.pairing import Pairing
from domain.arena.standing import Standing
from domain.deployment.gpu_slots import Occupant
from domain.deployment.resources import ReplicaPlan
from domain.errors import Conflict, PaddockError, Unavailable
from domain.submission.lifecycle import Status
from services.context import Context
from services.serving import replicas, traffic

Pair = tuple[str, str]  # submissions' ids
Servings = Mapping[str, ReplicaPlan]  # by key


class _Pool:
    def __init__(self, names: Sequence[str], standings: Mapping[str, Standing]) -> None:
        self.names = names
        self._pairing = Pairing([standings.get(name) for name in names]) if names[1:] else None

    def draw(self) -> Pair | None:
        if self._pairing is None:
            return None
        [(a, b)] = self._pairing.draw(default_rng())
        return self.names[a], self.names[b]


class Matchmaker:
    """It caches the deployed submissions until a status, the ratings or the slots change."""

    def __init__(self, context: Context) -> None:
        self._context, self._lock = context, threading.Lock()
        self._version: object = None
        self._ready_keys: set[str] | None = None
        self._servings: dict[str, Servings] = {}
        self._standings: dict[str, Standing] = {}
        self._all = self._ready = _Pool([], {})

    def pick(self) -> Pair:
        """A pair that is awake, if there is one. Now and then it wakes the best pair of all."""
        awake = self._context.ledger.slots.awake()
        with self._lock:
            self._refresh(awake - traffic.suspects())
            everyone, ready, servings = self._all, self._ready, self._servings
        if (best := everyone.draw()) is None:
            count = len(everyone.names)
            raise Conflict(f"A battle needs two deployed submissions, and there are {count}.")
        both = {**servings[best[0]], **servings[best[1]]}
        together = fit_together(self._context, both)
        if pair := ready.draw():
            wanted = both if together else servings[best[0]]
            self._rotate_in(wanted, awake, after=self._context.settings.arena_rotation)
            return pair
        if not together:
            return best
        self._rotate_in(both, awake, after=0)
        raise Unavailable("The replicas for a battle are waking.", "Try again in a moment.")

    def _refresh(self, ready_keys: set[str]) -> None:
        submissions, boards = self._context.ledger.submissions, self._context.ledger.leaderboards
        if (version := (submissions.last_transition(), boards.state().timestamp)) != self._version:
            self._servings = {  # A plan never changes, so each is parsed once.
                name: self._servings.get(name)
                or {each.key: each for each in submissions.get(name).planned.replicas}
                for name in submissions.ids_with_status(Status.DEPLOYED)
            }
            names = [n for n, own in self._servings.items() if fit_together(self._context, own)]
            self._standings = boards.standings(names)
            self._all = _Pool(names, self._standings)
            self._version, self._ready_keys = version, None
        if ready_keys != self._ready_keys:
            names = [n for n in self._all.names if self._servings[n].keys() <= ready_keys]
            self._ready, self._ready_keys = _Pool(names, self._standings), ready_keys

    def _rotate_in(self, servings: Servings, awake: set[str], after: float) -> None:
        """Wake these if there is room, or no slot has changed hands for `after` seconds."""
        asleep = [each for key, each in servings.items() if key not in awake]
        if asleep and all(self._may_wake(each, after) for each in asleep):
            with suppress(PaddockError):  # It is in the log of whoever failed.
                replicas.wake(self._context, list(servings.values()))

    def _may_wake(self, replica: ReplicaPlan, after: float) -> bool:
        holders, waiters = self._context.ledger.slots.of(replica.gpu_class)
        if waiters or any(each.occupant is Occupant.LOADING and each.users for each in holders):
            return False
        capacity = self._context.capacities[replica.gpu_class]
        if capacity.holds([*(each.memory for each in holders), replica.memory]):
            return True
        return (datetime.now(UTC) - max(each.since for each in holders)).total_seconds() >= after


def fit_together(context: Context, servings: Servings) -> bool:
    """If not, they take turns in the slots, and the voter waits."""
    with suppress(Conflict):
        replicas.check_room(context, servings.values())
        return True
    return False
