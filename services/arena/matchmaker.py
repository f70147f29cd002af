"""Picks who replies in the arena, and rotates sleeping submissions in."""

import random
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
from services.serving import traffic
from services.serving.replicas import fit_together
from services.serving.wake import wake

Pair = tuple[str, str]  # submission ids
Plans = Mapping[str, ReplicaPlan]  # by key


class _Pool:
    def __init__(self, names: Sequence[str], standings: Mapping[str, Standing]) -> None:
        self.names = names
        self._pairing = Pairing([standings.get(name) for name in names]) if len(names) > 1 else None

    def draw(self) -> Pair | None:
        if self._pairing is None:
            return None
        [(a, b)] = self._pairing.draw(default_rng())
        return self.names[a], self.names[b]


class Matchmaker:
    """Caches the deployed submissions until a status, the ratings or the slots change."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._lock = threading.Lock()
        self._version: object = None
        self._ready_keys: set[str] | None = None
        self._plans: dict[str, Plans] = {}  # by submission id
        self._unscored: set[str] = set()  # deployed, but kept out by `friendly_floor`
        self._standings: dict[str, Standing] = {}
        self._deployed = self._ready = _Pool([], {})

    def pick(self, absent: frozenset[str] = frozenset()) -> Pair:
        """Prefer a pair that is awake. Periodically, wake a pair drawn from all submissions."""
        awake = self._context.ledger.slots.awake()
        with self._lock:
            self._refresh(awake - traffic.suspects(), absent)
            deployed, ready, plans = self._deployed, self._ready, self._plans
        ideal = deployed.draw()
        if ideal is None and len(plans) > 1 and absent & plans.keys():
            raise Unavailable("Too few submissions are answering for a battle.", "Try again later.")
        if ideal is None:
            count = len(deployed.names)
            remedy = "Others need a score first: run `paddock evaluate`." if self._unscored else ""
            raise Conflict(
                f"A battle needs two deployed submissions, and there are {count}.", remedy
            )
        both = {**plans[ideal[0]], **plans[ideal[1]]}
        together = fit_together(self._context, both.values())
        if pair := ready.draw():
            wanted = both if together else plans[ideal[0]]
            self._rotate_in(wanted, awake, after=self._context.settings.arena_rotation)
            return pair
        if not together:
            return ideal
        self._rotate_in(both, awake, after=0)
        raise Unavailable("The replicas for a battle are waking.", "Try again in a moment.")

    def awake(self, absent: frozenset[str]) -> Sequence[str]:
        """The submissions that can reply at once."""
        return self._split(absent)[0]

    def rotate(self, absent: frozenset[str]) -> None:
        """Wake a sleeping submission, if there is room or the slots are due for a change."""
        if asleep := self._split(absent)[1]:
            awake = self._context.ledger.slots.awake()
            self._rotate_in(random.choice(asleep), awake, self._context.settings.arena_rotation)

    def wake_one(self, absent: frozenset[str]) -> None:
        """For a user who is waiting. It does nothing while a replica is loading."""
        ready, asleep = self._split(absent)
        if ready:
            return
        if not asleep and absent:
            raise Unavailable("No contestant is answering.", "Try again later.")
        if not asleep:
            raise Conflict("The arena has no contestants.", "Submit a model first.")
        plans = random.choice(asleep)
        if all(self._may_wake(plan, after=0) for plan in plans.values()):
            try:
                wake(self._context, list(plans.values()))
            except PaddockError:
                raise Unavailable(
                    "A contestant could not be woken. Its log has the reason.", "Try again."
                ) from None

    def _split(self, absent: frozenset[str]) -> tuple[Sequence[str], list[Plans]]:
        """The ids of the submissions that are awake, and the replicas of each of the others."""
        awake = self._context.ledger.slots.awake()
        with self._lock:
            self._refresh(awake - traffic.suspects(), absent)
            asleep = set(self._deployed.names).difference(self._ready.names)
            return self._ready.names, [self._plans[name] for name in asleep]

    def _refresh(self, ready_keys: set[str], absent: frozenset[str]) -> None:
        ledger = self._context.ledger
        version = (
            ledger.submissions.last_transition(),
            ledger.leaderboards.state().timestamp,
            absent,
        )
        newly_scored = self._unscored and ledger.submissions.scored(self._unscored)
        if version != self._version or newly_scored:
            self._read_plans()
            plans = self._plans
            names = [name for name in plans if fit_together(self._context, plans[name].values())]
            names = [name for name in names if name not in absent]
            self._standings = ledger.leaderboards.standings(names)
            self._deployed = _Pool(names, self._standings)
            self._version = version
            self._ready_keys = None
        if ready_keys != self._ready_keys:
            names = [n for n in self._deployed.names if self._plans[n].keys() <= ready_keys]
            self._ready = _Pool(names, self._standings)
            self._ready_keys = ready_keys

    def _read_plans(self) -> None:
        """Find who may battle. A plan never changes, so each is read only once."""
        submissions = self._context.ledger.submissions
        plans = {}
        unscored = set()
        for name in submissions.ids_with_status(Status.DEPLOYED):
            if name in self._plans:
                plans[name] = self._plans[name]
                continue
            submission = submissions.get(name)
            if submission.needs_score(self._context.settings.friendly_floor):
                unscored.add(name)
            else:
                plans[name] = {plan.key: plan for plan in submission.planned.replicas}
        self._plans = plans
        self._unscored = unscored

    def _rotate_in(self, plans: Plans, awake: set[str], after: float) -> None:
        """Wake these if there is room, or if no slot has had a new replica for `after` seconds."""
        asleep = [plan for key, plan in plans.items() if key not in awake]
        if asleep and all(self._may_wake(plan, after) for plan in asleep):
            with suppress(PaddockError):  # The failure is in its submissions' logs.
                wake(self._context, list(plans.values()))

    def _may_wake(self, replica: ReplicaPlan, after: float) -> bool:
        holders, waiters = self._context.ledger.slots.of(replica.gpu_class)
        if waiters or any(each.occupant is Occupant.LOADING and each.users for each in holders):
            return False
        capacity = self._context.capacities[replica.gpu_class]
        if capacity.holds([*(each.memory for each in holders), replica.memory]):
            return True
        return (datetime.now(UTC) - max(each.since for each in holders)).total_seconds() >= after
