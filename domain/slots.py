"""Who gets a slot next, and which replica sleeps for it."""

from collections.abc import Collection, Sequence
from datetime import datetime
from enum import StrEnum
from typing import NamedTuple

from domain.values import Value


class Occupant(StrEnum):
    JOB = "job"  # holds its slot only while it uses it
    LOADING = "loading"
    AWAKE = "awake"


class Want(Value):
    name: str  # a replica's key, or that of what a job works on
    gpu_class: str
    purpose: str


class Holder(Want):
    number: int
    occupant: Occupant
    since: datetime
    last_used: datetime
    protected_until: datetime
    users: int  # requests in flight, and flows at work
    draining: bool

    def may_sleep(self, now: datetime) -> bool:
        """A replica first serves those who woke it, or two would take turns at only loading."""
        if self.occupant is Occupant.AWAKE:
            return self.protected_until <= now
        return not self.users


class Waiter(Want):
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
    capacity: int,
    spare: Collection[str],
    now: datetime,
) -> Take | Drain | Wait:
    """First come, first served, so that neither replicas nor jobs starve.

    `spare` names the replicas that the waiter itself is using.
    """
    held = {holder.name for holder in holders}
    # Whoever waits for a replica that drains can do nothing until then, and holds nobody up.
    firsts = {waiter.name: waiter for waiter in reversed(ahead) if waiter.name not in held}
    if me.name in held:
        return Wait("the replica to give up its slot and get one again")
    if me.name in firsts and firsts[me.name].victim not in spare:  # Or each would await the other.
        return Wait("a slot for the replica")
    free = sorted(set(range(capacity)) - {holder.number for holder in holders})
    if len(firsts) < min(len(free), capacity - len(holders)):
        return Take(free[0])
    if victim := next((holder for holder in holders if holder.name == me.victim), None):
        return Drain(victim)
    if free or any(waiter.victim is None for waiter in firsts.values()):
        return Wait("a slot, behind earlier work")

    others = [holder for holder in holders if not holder.draining and holder.name not in spare]
    if rested := [holder for holder in others if holder.may_sleep(now)]:
        return Drain(min(rested, key=lambda holder: (holder.users > 0, holder.last_used)))
    if any(holder.occupant is not Occupant.JOB for holder in others):
        return Wait("a slot, whose replica has only just been woken")
    return Wait(f"a slot, which {holders[0].purpose} holds")


class Claimed(Value):
    submissions: tuple[str, ...]  # those that the caller may see


class ShownHolder(Want, Claimed):
    number: int
    occupant: Occupant
    since: datetime
    draining: bool
    users: int | None  # For admins only: it would tell a voter whose model is in the battle.


class ShownWaiter(Waiter, Claimed): ...


class SlotBoard(Value):
    slots: int
    gpu_classes: dict[str, int]  # the slots of each
    holders: tuple[ShownHolder, ...]
    waiters: tuple[ShownWaiter, ...]
    asleep: tuple[str, ...]  # deployed submissions
