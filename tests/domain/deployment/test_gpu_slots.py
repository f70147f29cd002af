from datetime import UTC, datetime, timedelta

import pytest

from domain.deployment.gpu_slots import Capacity, Drain, Holder, Take, Wait, Waiter, next_action

NOW = datetime(2025, 1, 1, tzinfo=UTC)


def holder(name, idle=0, protected=0, users=0, occupant="awake", draining=False, memory=0):
    return {
        "name": name,
        "gpu_class": "g",
        "purpose": f"a {name}",
        "since": NOW,
        "memory": memory,
        "users": users,
        "occupant": occupant,
        "draining": draining,
        "last_used": NOW - timedelta(seconds=idle),
        "protected_until": NOW + timedelta(seconds=protected),
    }


def waiter(name, victim=None, memory=0):
    return Waiter(name=name, gpu_class="g", purpose="", since=NOW, victim=victim, memory=memory)


def move(*held, ahead=(), requester=None, in_use=(), slots=2):
    holders = [Holder(number=number, **fields) for number, fields in enumerate(held)]
    found = next_action(
        requester or waiter("requester"), ahead, holders, Capacity(slots, 10), in_use, NOW
    )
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
    ids=["less idle", "busy", "just woken", "already draining"],
)
def test_the_replica_that_has_been_idle_longest_sleeps(kept):
    assert move(kept, holder("victim", idle=9)) == "victim"


def test_a_busy_replica_is_drained_so_that_jobs_do_not_starve():
    assert move(holder("job", occupant="job", users=1), holder("busy", users=5)) == "busy"


def test_jobs_and_loading_replicas_are_waited_for_and_the_reason_says_so():
    job = holder("quantize run", occupant="job", users=1)
    assert move(job, job | {"name": "another"}) == Wait("a slot, which a quantize run holds")
    assert "just been woken" in move(job, holder("new", occupant="loading", users=1)).reason
    assert move(job, holder("died", occupant="loading")) == "died"


def test_a_blend_keeps_its_slots_and_does_not_wait_for_those_it_blocks():
    own, other = holder("own", idle=99, users=1, draining=True), holder("other")
    ahead = [waiter("job", victim="own"), waiter("own")]
    assert move(own, other, ahead=ahead, in_use=["own"]) == "other"
    assert move(own, other, ahead=[waiter("requester", victim="own")], in_use=["own"]) == "other"


def test_memory_decides_how_many_fit():
    small = [holder(f"small {n}", idle=n, memory=1) for n in range(6)]
    assert move(*small, requester=waiter("requester", memory=4), slots=9) == Take(6)
    assert move(*small, requester=waiter("requester", memory=5), slots=9) == "small 5"
    assert move(requester=waiter("huge", memory=99), slots=9) == Take(0)


def test_memory_that_is_freed_for_a_large_model_is_kept_for_it():
    ahead = [waiter("large", victim="old", memory=9)]
    old = holder("old", draining=True, memory=2)
    assert move(old, ahead=ahead, requester=waiter("requester", memory=1), slots=9) == Take(1)
    assert isinstance(
        move(old, ahead=ahead, requester=waiter("requester", memory=2), slots=9), Wait
    )


def test_no_replica_sleeps_for_a_model_that_must_wait_for_a_job_anyway():
    held = holder("build", occupant="job", users=1, memory=6), holder("idle", memory=1)
    assert move(*held, requester=waiter("requester", memory=5), slots=9) == Wait(
        "a slot, which a build holds"
    )


def test_a_blend_goes_before_a_job_that_waits_for_the_memory_of_its_first_replica():
    own, job = holder("own", occupant="loading", users=1, memory=4), waiter("job", memory=8)
    assert move(
        own, ahead=[job], requester=waiter("requester", memory=4), in_use=["own"], slots=9
    ) == Take(1)


def test_a_waiter_does_not_overtake_an_earlier_one_whose_victim_is_gone():
    assert move(ahead=[waiter("first", victim="gone")], slots=1) == Wait(
        "a slot, behind earlier work"
    )
