from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from threading import Event

import pytest

from blocks.ledger import leases as module
from blocks.ledger.locks import give_up
from blocks.ledger.sql.database import connect, now
from blocks.ledger.sql.schema.resources import tickets
from domain.errors import Cancelled

LEASE = timedelta(seconds=30)

pytestmark = pytest.mark.timeout(60)


@pytest.fixture
def ledger(ledger, monkeypatch):
    monkeypatch.setattr(module, "POLL_SECONDS", 0.01)
    return ledger


def test_waiters_go_by_priority_then_by_arrival_and_never_oust_the_holder(ledger):
    order = []

    def work(name, priority, queued):
        with ledger.locks.hold("gpu", name, lambda _: queued.set(), priority):
            order.append(name)

    with ThreadPoolExecutor(3) as pool, ledger.locks.hold("gpu", "holder"):
        for name, priority in [("profile", 0), ("score", 0), ("quantize", 1)]:
            queued = Event()
            pool.submit(work, name, priority, queued)
            assert queued.wait(30)
        order.append("holder")
    assert order == ["holder", "quantize", "profile", "score"]


def test_a_waiter_learns_who_is_ahead_and_may_leave_the_queue(ledger):
    hold = ledger.locks.hold
    with (
        hold("gpu", "a profile"),
        pytest.raises(Cancelled, match="a profile"),
        hold("gpu", "", give_up),
    ):
        pass
    with hold("gpu", "the next", give_up):
        pass


def test_locks_of_different_names_do_not_wait_for_each_other(ledger):
    with ledger.locks.hold("one", ""), ledger.locks.hold("other", "", give_up):
        pass


def test_a_run_that_is_revoked_loses_its_locks_and_learns_of_it(ledger):
    ledger = ledger.model_copy(update={"lease_seconds": 6})
    lost = Event()
    with ledger.locks.heartbeat("run-1", lost.set), ledger.locks.hold("gpu", "the run"):
        assert ledger.locks.live_runs() == {"run-1"}
        ledger.locks.revoke("run-1")
        with ledger.locks.hold_if_free("gpu", "the next"):
            assert (ledger.locks.live_runs(), lost.wait(30)) == (set(), True)


def test_a_dead_holder_keeps_the_lock_only_until_its_lease_ends(ledger, monkeypatch):
    dead = {"id": "x", "lock": "gpu", "purpose": "the dead", "priority": 0, "granted": True}
    with connect(ledger.url.get_secret_value()).write() as db:
        db.execute(tickets.insert().values(**dead, taken=now(), expires=now() + LEASE))
    waited_for = []

    def let_the_lease_pass(ahead):
        waited_for.append(ahead)
        monkeypatch.setattr(module, "now", lambda: now() + LEASE)

    with ledger.locks.hold("gpu", "the living", let_the_lease_pass):
        assert waited_for == ["the dead"]
