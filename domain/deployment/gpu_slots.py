"""GPU slot scheduling: who gets the next slot, and which replica is put to sleep to free it."""

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from datetime import datetime
from enum import StrEnum
from typing import NamedTuple

from domain.values import Value


class Occupant(StrEnum):
    JOB = "job"  # holds its slot only while it runs
    LOADING = "loading"
    AWAKE = "awake"


class SlotRequest(Value):
    name: str  # the key of the replica, or of the resource that the job works on
    gpu_class: str
    purpose: str
    memory: float = 0  # bytes that it needs on a machine without a GPU


class Capacity(NamedTuple):
    slots: int
    memory: float = math.inf  # bytes, shared by the slots

    def holds(self, needs: Sequence[float]) -> bool:
        """Whether these memory needs fit. One always does: `inspect` rejects oversized models."""
        return len(needs) <= self.slots and (len(needs) == 1 or sum(needs) <= self.memory)


class Holder(SlotRequest):
    number: int
    occupant: Occupant
    since: datetime
    last_used: datetime
    protected_until: datetime
    users: int  # running flows, and groups of requests in flight
    draining: bool

    def may_sleep(self, now: datetime) -> bool:
        """A replica that just woke is protected, or two could keep evicting each other."""
        if self.occupant is Occupant.AWAKE:
            return self.protected_until <= now
        return not self.users


class Waiter(SlotRequest):
    since: datetime
    victim: str | None  # the replica that is being drained to make room for it


class Take(NamedTuple):
    number: int


class Drain(NamedTuple):
    victim: Holder


class Wait(NamedTuple):
    reason: str


def next_action(
    waiter: Waiter,
    ahead: Sequence[Waiter],
    holders: Sequence[Holder],
    capacity: Capacity,
    in_use: Collection[str],
    now: datetime,
) -> Take | Drain | Wait:
    """Decide what `waiter` does next. First come, first served, so that nothing starves.

    `ahead` are the earlier waiters. `in_use` names the replicas that this waiter is itself using,
    which must not be drained for it.
    """
    held = {holder.name: holder for holder in holders}
    if waiter.name in held:
        return Wait("the replica to release its slot and get a new one")
    # A waiter whose replica is still draining cannot proceed yet, so it blocks nobody.
    earlier = {other.name: other for other in reversed(ahead) if other.name not in held}
    if any(held[name].users for name in in_use if name in held):
        earlier = {}  # They may be waiting for the slots that this waiter holds.
    if waiter.name in earlier and earlier[waiter.name].victim not in in_use:
        return Wait("a slot for the replica")

    if capacity.holds([*_peak_memory(earlier.values(), held), waiter.memory]):
        free = set(range(capacity.slots)) - {holder.number for holder in holders}
        return Take(min(free))
    if waiter.victim in held:
        return Drain(held[waiter.victim])
    if any(other.victim not in held for other in earlier.values()):
        return Wait("a slot, behind earlier work")

    others = [holder for holder in holders if not holder.draining and holder.name not in in_use]
    jobs = [holder for holder in others if holder.occupant is Occupant.JOB and holder.users]
    if jobs and not capacity.holds([*(job.memory for job in jobs), waiter.memory]):
        return Wait(f"a slot, which {jobs[0].purpose} holds")
    evictable = [holder for holder in others if holder.may_sleep(now)]
    if evictable:
        return Drain(min(evictable, key=lambda holder: (holder.users > 0, holder.last_used)))
    if any(holder.occupant is not Occupant.JOB for holder in others):
        return Wait("a slot, whose replica has only just been woken")
    return Wait(f"a slot, which {holders[0].purpose} holds")


def _peak_memory(waiters: Iterable[Waiter], held: Mapping[str, Holder]) -> list[float]:
    """Peak memory per slot until these waiters are served. Each takes its victim's slot."""
    needs = {name: holder.memory for name, holder in held.items()}
    for waiter in waiters:
        place = waiter.victim if waiter.victim and waiter.victim in held else waiter.name
        needs[place] = max(needs.get(place, 0), waiter.memory)
    return list(needs.values())


class _WithSubmissions(Value):
    submissions: tuple[str, ...]  # those that the caller may see


class ShownHolder(SlotRequest, _WithSubmissions):
    number: int
    occupant: Occupant
    since: datetime
    draining: bool
    users: int | None  # For admins only: it would tell a voter whose model is in the battle.


class ShownWaiter(Waiter, _WithSubmissions): ...


class SlotBoard(Value):
    slots: int
    gpu_classes: dict[str, int]  # the number of slots in each class
    memory: float | None = None  # the bytes that they share, on a machine without a GPU
    holders: tuple[ShownHolder, ...]
    waiters: tuple[ShownWaiter, ...]
    asleep: tuple[str, ...]  # deployed submissions
