"""What the `reconcile` flow and the restarts repair. tests/e2e/test_faults.py uses real kills."""

import asyncio
import sqlite3
import threading
from contextlib import closing, suppress
from datetime import timedelta
from itertools import islice

import httpx
import psutil
import pytest

from blocks.ledger.locks import Locks
from domain.errors import Outage
from flows.support import lost_runs, orphans
from services.serving import traffic
from tests.support.checkpoints import save_model
from tests.support.platform import HELLO, until

SETTINGS = {
    "PADDOCK_RECONCILE_INTERVAL": "1",
    "PADDOCK_MAX_REQUESTS_PER_REPLICA": "100",
    "PADDOCK_MEMORY_GB": "2.5",
    "PADDOCK_MIN_AWAKE": "0",
}


@pytest.fixture(scope="module")
def local(in_process):
    with in_process(**SETTINGS) as running:
        running.patch.setattr("blocks.replica_client.PROBE_INTERVAL", 1)
        yield running


@pytest.fixture(scope="module")
def submit_new(local, tmp_path_factory):
    seeds = iter(range(200, 300))

    def submit(**config):
        return local.submit(save_model(tmp_path_factory.mktemp("m"), seed=next(seeds), **config))

    return submit


@pytest.fixture(scope="module")
def pair(local, submit_new):
    names = [submit_new(), submit_new()]
    assert [local.settled(name)["status"] for name in names] == ["deployed"] * 2
    return names


@pytest.fixture
def short_probes(monkeypatch):
    monkeypatch.setattr("blocks.replica_client.PROBE_TIMEOUT", 4)


def test_a_build_that_keeps_dying_fails_with_the_reason(local, submit_new):
    before = local.stored()
    local.kill_at("after quantize: download, quantize, upload", times=4)
    failure = local.settled(submit_new())["failure"]
    assert (failure["stage"], "killed" in failure["cause"]) == ("quantize", True)
    until(lambda: local.stored() == before)


def test_a_replica_that_keeps_dying_is_deactivated_with_the_reason(local, submit_new):
    before = local.replicas()
    local.settled(name := submit_new())
    for _ in range(4):
        local.await_answer(name)
        processes = local.replica_processes(name)
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        until(lambda: not local.chat(name).is_success or local.replica_processes(name) != processes)  # noqa: B023
    until(lambda: local.info(name)["status"] == "inactive")
    assert "its replica died 4 times" in local.settled(name)["history"][-1]["reason"]
    assert local.replicas() == before
    local.tear_down(name)


@pytest.mark.slow
def test_a_replica_that_hangs_in_its_stress_check_is_replaced(local, submit_new, short_probes):
    def hang():
        for process in local.replica_processes(name):
            process.suspend()

    local.at("before deploy: stress check", hang)
    info = local.settled(name := submit_new())
    assert {run["outcome"] for run in info["runs"]} == {"completed"}
    assert "stress check was interrupted" in local.log(name)
    local.tear_down(name)


@pytest.mark.slow
def test_a_frozen_replica_with_270_abandoned_chats_blocks_no_other_and_restarts(
    local, pair, short_probes
):
    stopped, other = pair

    async def abandon():
        """Return the first 170 answers, and drop the other requests."""
        options = {"base_url": local.url, "headers": local.http.headers, "timeout": 120}
        async with httpx.AsyncClient(**options, limits=httpx.Limits(max_connections=None)) as http:
            path = f"/models/{stopped}/chat"
            chats = [asyncio.create_task(http.post(path, json=HELLO)) for _ in range(270)]
            answers = [await each for each in islice(asyncio.as_completed(chats), 170)]
            for chat in chats:
                chat.cancel()
            await asyncio.gather(*chats, return_exceptions=True)
            return answers

    def requests_in_flight():
        return sum(traffic._requests.values())

    with local.ledger.locks.hold("reconcile", "a test"):
        for process in local.replica_processes(stopped):
            process.suspend()
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr("blocks.replica_client.PROBE_INTERVAL", 3600)  # No probe ends a request.
            assert {answer.status_code for answer in asyncio.run(abandon())} == {429}
            until(lambda: not requests_in_flight())
        assert local.chat(other).status_code == 200
        assert "does not answer" in local.chat(stopped).text
    local.await_answer(stopped)
    assert "The replica does not answer" in local.log(stopped)


def test_a_run_that_completes_during_the_check_is_not_marked_dead(local, pair, monkeypatch):
    name = pair[0]
    paused = threading.Event()
    resumed = threading.Event()
    checker = threading.current_thread()

    def finish_the_run_first(locks, real=Locks.live_runs):
        if threading.current_thread() is checker:
            resumed.set()
            until(lambda: {run["state_type"] for run in local.flow_runs(name)} == {"COMPLETED"})
        return real(locks)

    local.at("after score: store", lambda: (paused.set(), resumed.wait(120)))
    local.http.post(f"/models/{name}/evaluate").raise_for_status()
    assert paused.wait(120)
    monkeypatch.setattr(Locks, "live_runs", finish_the_run_first)
    assert lost_runs.end_dead(local.context) == []


def test_a_judge_run_that_never_reached_prefect_is_started(local, pair, monkeypatch):
    def unreachable(*_, **__):
        raise httpx.ConnectError("refused")

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("services.runs.dispatch.run_deployment", unreachable)
        judging = local.http.post("/comparisons", json={"submissions": pair, "limit": 1}).json()
        path = f"/judgings/{judging['id']}"
        until(lambda: "Prefect cannot be reached" in local.http.get(path).json()["detail"])
    monkeypatch.setattr(lost_runs, "START_GRACE", timedelta())
    until(lambda: local.http.get(path).json()["outcome"] == "completed")


def test_one_repair_that_fails_holds_up_no_other(local, pair, monkeypatch):
    def store_is_down(_):
        raise Outage("The store is down.")

    battles = [local.http.post("/battles", json=HELLO).json()["battle_id"] for _ in range(2)]
    local.http.post(f"/battles/{battles[0]}/vote", json={"vote": "a"}).raise_for_status()
    with closing(sqlite3.connect(local.home / "ledger.db")) as db, db:
        db.execute("UPDATE battles SET timestamp = '2020-01-01 00:00:00.000000'")
    monkeypatch.setattr(orphans, "find_orphans", store_is_down)

    state = until(
        lambda: (ended := local.start_by_hand("reconcile"))["name"] != "Skipped" and ended
    )
    assert (state["type"], "remove orphans: The store is down" in state["message"]) == (
        "FAILED",
        True,
    )
    voted, unvoted = (local.http.post(f"/battles/{b}/vote", json={"vote": "a"}) for b in battles)
    assert (voted.status_code, unvoted.status_code, "expired" in unvoted.text) == (200, 404, True)


def test_a_second_reconcile_run_is_skipped(local):
    with local.ledger.locks.hold("reconcile", "a test"):
        assert local.start_by_hand("reconcile")["name"] == "Skipped"


def test_replicas_are_admitted_by_the_memory_that_they_need(local, pair, submit_new):
    def awake():
        return {name for each in local.json("slots")["holders"] for name in each["submissions"]}

    for name in pair:
        local.await_answer(name)
    assert awake() == set(pair)
    # Its KV cache takes a gigabyte, which leaves room for only one of the pair.
    large = submit_new(head_dim=1024, num_key_value_heads=4)
    local.settled(large)
    for name in (*pair, large):
        local.await_answer(name)
    assert awake() == {pair[1], large}
