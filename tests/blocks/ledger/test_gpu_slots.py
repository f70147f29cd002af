import random
import time
from concurrent.futures import ThreadPoolExecutor
from threading import Event

import pytest

from blocks.ledger import leases
from domain.deployment.gpu_slots import Capacity, Occupant, SlotRequest
from domain.errors import Cancelled
from tests.support.platform import until

pytestmark = pytest.mark.timeout(120)


@pytest.fixture
def slots(ledger, monkeypatch):
    monkeypatch.setattr(leases, "POLL_SECONDS", 0.01)
    return ledger.slots


def want(name, memory=0):
    return SlotRequest(name=name, gpu_class="g", purpose=name, memory=memory)


def give_up(reason):
    raise Cancelled(reason)


def wake(slots, name, protected=0):
    with slots.use(want(name), Capacity(1), give_up, print):
        slots.mark(name, Occupant.AWAKE, protected)


def test_a_replica_is_drained_before_it_sleeps_and_takes_no_new_request_meanwhile(slots):
    wake(slots, "replica")
    slept, waits = [], Event()

    def job():
        with slots.use(want("job"), Capacity(1), lambda _: waits.set(), slept.append) as number:
            return number, [holder.name for holder in slots.of("g")[0]]

    with ThreadPoolExecutor(1) as pool:
        with slots.use_if_awake(want("replica")) as in_flight:
            started = pool.submit(job)
            assert waits.wait(30)
            with slots.use_if_awake(want("replica")) as admitted:
                assert (in_flight, admitted, slept) == (True, False, [])
        assert (started.result(), slept) == ((0, ["job"]), ["replica"])
    assert slots.of("g") == ([], [])


def test_a_waiter_that_gives_up_leaves_the_replica_awake(slots):
    wake(slots, "replica")
    with slots.use_if_awake(want("replica")), pytest.raises(Cancelled, match="finish its work"):
        wake(slots, "other")
    assert slots.awake() == {"replica"}


def test_a_replica_that_was_just_woken_is_left_in_peace(slots):
    wake(slots, "replica", protected=600)
    slots.mark("replica", Occupant.AWAKE)
    with pytest.raises(Cancelled, match="just been woken"):
        wake(slots, "other")


def test_a_killed_job_loses_its_slot(slots, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(leases, "expiry", lambda _: leases.now())
        killed = slots.use(want("job"), Capacity(1), give_up, print)
        killed.__enter__()
    wake(slots, "replica")
    assert slots.awake() == {"replica"}


def test_a_crowd_never_has_more_running_than_there_are_slots_and_all_get_their_turn(slots):
    running, most = set(), []

    def work(turn):
        name = random.Random(turn).choice(["a", "b", "c", "d", f"job {turn}"])
        with slots.use(want(name), Capacity(2), lambda _: None, running.discard):
            running.add(name)
            most.append(len(running))
            time.sleep(0.005)
            assert name in running
            running.discard(name) if "job" in name else slots.mark(name, Occupant.AWAKE)

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(work, range(80)))
    assert (len(most), max(most)) == (80, 2)


def test_a_crowd_never_needs_more_memory_than_there_is_and_all_get_their_turn(slots):
    sizes, running, totals = {"a": 1, "b": 2, "c": 3, "d": 4, "e": 9, "f": 10}, {}, []

    def work(turn):
        name = random.Random(turn).choice([*sizes, f"job {turn}"])
        need = want(name, sizes.get(name, 5))
        with slots.use(need, Capacity(20, 10), lambda _: None, lambda n: running.pop(n, None)):
            running[name] = need.memory
            totals.append(sum(list(running.values())))
            time.sleep(0.005)
            assert name in running
            running.pop(name) if "job" in name else slots.mark(name, Occupant.AWAKE)

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(work, range(80)))
    assert (len(totals), max(totals)) == (80, 10)


def test_a_shared_use_keeps_the_replica_until_its_last_request_has_left(ledger, slots, monkeypatch):
    monkeypatch.setattr("blocks.ledger.shared_leases.JOIN_SECONDS", 0.5)
    wake(slots, "replica")
    use = ledger.shared_leases.current(want("replica"))
    assert use.join()
    until(lambda: not use.is_open, seconds=30)
    assert not use.join()
    with pytest.raises(Cancelled, match="finish its work"):
        wake(slots, "other")
    use.leave()
    until(lambda: not slots.of("g")[0][0].users, seconds=30)
    wake(slots, "other")
    assert ledger.shared_leases.current(want("replica")) is None
