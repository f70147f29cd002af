from datetime import UTC, datetime, timedelta

import pytest

from domain.slots import Drain, Holder, Take, Wait, Waiter, next_move

NOW = datetime(2025, 1, 1, tzinfo=UTC)


def holder(name, idle=0, protected=0, users=0, occupant="awake", draining=False):
    return {
        "name": name,
        "gpu_class": "g",
        "purpose": f"a {name}",
        "since": NOW,
        "users": users,
        "occupant": occupant,
        "draining": draining,
        "last_used": NOW - timedelta(seconds=idle),
        "protected_until": NOW + timedelta(seconds=protected),
    }


def waiter(name, victim=None):
    return Waiter(name=name, gpu_class="g", purpose="", since=NOW, victim=victim)


def move(*held, ahead=(), me=None, spare=()):
    holders = [Holder(number=number, **fields) for number, fields in enumerate(held)]
    found = next_move(me or waiter("me"), ahead, holders, 2, spare, NOW)
    return found.victim.name if isinstance(found, Drain) else found


def test_a_free_slot_goes_to_whoever_came_first():
    assert move(holder("a")) == Take(1)
    assert isinstance(move(holder("a"), ahead=[waiter("first")]), Wait)
    assert move(ahead=[waiter("first"), waiter("first")]) == Take(0)


@pytest.mark.parametrize(
    "kept",
    [
        holder("kept", idle=1),
        holder("kept", idle=99, users=1),
        holder("kept", idle=99, protected=1),
        holder("kept", idle=99, draining=True),
    ],
    ids=["less idle", "busy", "just woken", "promised"],
)
def test_the_replica_that_has_been_idle_longest_sleeps(kept):
    assert move(kept, holder("victim", idle=9)) == "victim"


def test_a_busy_replica_is_drained_rather_than_let_it_starve_a_job():
    assert move(holder("job", occupant="job", users=1), holder("busy", users=5)) == "busy"


def test_jobs_and_loading_replicas_are_waited_for_and_the_reason_says_so():
    job = holder("quantize run", occupant="job", users=1)
    assert move(job, job) == Wait("a slot, which a quantize run holds")
    assert "just been woken" in move(job, holder("new", occupant="loading", users=1)).reason
    assert move(job, holder("died", occupant="loading")) == "died"


def test_a_blend_that_gathers_slots_keeps_its_own_and_is_not_held_up_by_those_it_holds_up():
    own, other = holder("own", idle=99, users=1, draining=True), holder("other")
    ahead = [waiter("job", victim="own"), waiter("own")]
    assert move(own, other, ahead=ahead, spare=["own"]) == "other"
    assert move(own, other, ahead=[waiter("me", victim="own")], spare=["own"]) == "other"
