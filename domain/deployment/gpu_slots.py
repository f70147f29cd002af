"""Who gets a slot next, and which replica sleeps for it."""

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from datetime import datetime
from enum import StrEnum
from typing import NamedTuple

from domain.values import Value


class Occupant(StrEnum):
    JOB = "job"  # holds its slot only while it uses it
    LOADING = "loading"
    AWAKE = "awake"


class SlotRequest(Value):
    name: str  # a replica's key, or that of what a job works on
    gpu_class: str
    purpose: str
    memory: float = 0  # bytes that it needs on a machine without a GPU


class Capacity(NamedTuple):
    slots: int
    memory: float = math.inf  # bytes, shared by the slots

    def holds(self, needs: Sequence[float]) -> bool:
        """One alone always fits: inspection refuses a model that is too large for the machine."""
        return len(needs) <= self.slots and (len(needs) == 1 or sum(needs) <= self.memory)


class Holder(SlotRequest):
    number: int
    occupant: Occupant
    since: datetime
    last_used: datetime
    protected_until: datetime
    users: int  # flows at work, and groups of requests in flight
    draining: bool

    def may_sleep(self, now: datetime) -> bool:
        """A replica first serves those who woke it, or two would take turns at only loading."""
        if self.occupant is Occupant.AWAKE:
            return self.protected_until <= now
        return not self.users


class Waiter(SlotRequest):
    since: datetime
    victim: str | None  # the replica that drains for it


class Take(NamedTuple):
    number: int


class Drain(NamedTuple):
    victim: Holder


class Wait(NamedTuple):
    reason: str


def next_move(
    me: Waiter,
    ahead: Sequence[Waiter],
    holders: Sequence[Holder],
    capacity: Capacity,
    spare: Collection[str],
    now: datetime,
) -> Take | Drain | Wait:
    """First come, first served, so that neither replicas nor jobs starve.

    `spare` names the replicas that the waiter itself is using.
    """
    held = {holder.name: holder for holder in holders}
    if me.name in held:
        return Wait("the replica to give up its slot and get one again")
    # Whoever waits for a replica that drains can do nothing until then, and holds nobody up.
    firsts = {waiter.name: waiter for waiter in reversed(ahead) if waiter.name not in held}
    if any(held[name].users for name in spare if name in held):
        firsts = {}  # They may be waiting for the slots that it holds.
    if me.name in firsts and firsts[me.name].victim not in spare:
        return Wait("a slot for the replica")

    if capacity.holds([*_needs_after(firsts.values(), held), me.memory]):
        return Take(min(set(range(capacity.slots)) - {holder.number for holder in holders}))
    if me.victim in held:
        return Drain(held[me.victim])
    if any(waiter.victim not in held for waiter in firsts.values()):
        return Wait("a slot, behind earlier work")

    others = [holder for holder in holders if not holder.draining and holder.name not in spare]
    jobs = [holder for holder in others if holder.occupant is Occupant.JOB and holder.users]
    if jobs and not capacity.holds([*(job.memory for job in jobs), me.memory]):
        return Wait(f"a slot, which {jobs[0].purpose} holds")
    if rested := [holder for holder in others if holder.may_sleep(now)]:
        return Drain(min(rested, key=lambda holder: (holder.users > 0, holder.last_used)))
    if any(holder.occupant is not Occupant.JOB for holder in others):
        return Wait("a slot, whose replica has only just been woken")
    return Wait(f"a slot, which {holders[0].purpose} holds")


def _needs_after(waiters: Iterable[Waiter], held: Mapping[str, Holder]) -> list[float]:
    """The most that each slot needs until these have theirs. Each takes its victim's place."""
    needs = {name: holder.memory for name, holder in held.items()}
    for waiter in waiters:
        place = waiter.victim if waiter.victim and waiter.victim in held else waiter.name
        needs[place] = max(needs.get(place, 0), waiter.memory)
    return list(needs.values())


class Claimed(Value):
    submissions: tuple[str, ...]  # those that the caller may see


class ShownHolder(SlotRequest, Claimed):
    number: int
    occupant: Occupant
    since: datetime
    draining: bool
    users: int | None  # For admins only: it would tell a voter whose model is in the battle.


class ShownWaiter(Waiter, Claimed): ...


class SlotBoard(Value):
    slots: int
    gpu_classes: dict[str, int]  # the slots of each
    memory: float | None = None  # the bytes that they share, on a machine without a GPU
    holders: tuple[ShownHolder, ...]
    waiters: tuple[ShownWaiter, ...]
    asleep: tuple[str, ...]  # deployed submissions
