"""The fault matrix: nothing but the platform itself repairs what is done to it here."""

import os
import signal
import time
import uuid
from datetime import UTC, datetime

import httpx
import psutil
import pytest

from tests.support.faults import Victim
from tests.support.platform import HELLO, until

pytestmark = pytest.mark.slow

STAGES = {
    "quantize": "quantize: download, quantize, upload",
    "start": "deploy: wait ready",
    "stress check": "deploy: stress check",
    "profile": "profile: sweep",
    "score": "score: generate",
}
TEARDOWN = "teardown: release replica"


@pytest.fixture(scope="module")
def victim(tmp_path_factory, hub_server):
    with Victim(tmp_path_factory.mktemp("faults"), hub_server).running() as running:
        yield running


@pytest.fixture(autouse=True)
def leave_only_the_resident(victim):
    """So that one failure is one failure."""
    yield
    (victim.home / "pause").unlink(missing_ok=True)
    statuses = victim.http.get("/models/").json()
    victim.tear_down(*{n for n in statuses if statuses[n] != "torndown"} - {victim.resident})


def strike(victim, target, stage, act):
    """A run dies with the stage's work done but not recorded. A replica dies before the work."""
    victim.pause_at(f"{'before' if target == 'replica' else 'after'} {stage}")
    result = act()
    with victim.paused() as run:
        if target == "run":
            run.kill()
        elif target == "replica":
            # A build has no replica yet, so there it is the resident's that dies.
            victim.kill("gpu.server", but=victim.residents_replica * (stage != STAGES["quantize"]))
        else:
            victim.cut_the_power()
    if target == "platform":
        victim.start()
    return result


@pytest.mark.parametrize("stage", STAGES)
@pytest.mark.parametrize("target", ["run", "replica", "platform"])
def test_a_kill_in_any_stage_loses_nothing_and_leaks_nothing(victim, target, stage):
    name = strike(victim, target, STAGES[stage], victim.submit_new)
    victim.assert_recovers(name)
    if stage == "quantize" and target != "replica":
        assert "Resuming with 1 weight file" in victim.log(name)
        weights = max(victim.home.glob("artifacts/*/*.safetensors"), key=os.path.getmtime)
        _, second = (s for s in victim.info(name)["stages"] if s["name"].startswith("download"))
        assert weights.stat().st_mtime < datetime.fromisoformat(second["started"]).timestamp()

    def tear_down():
        victim.http.post(f"/models/{name}/teardown").raise_for_status()

    if stage == "score":  # The last case for each target goes on to the teardown's.
        strike(victim, target, TEARDOWN, tear_down)
    else:
        tear_down()
    victim.assert_gone(name)


def test_a_dropped_event_and_then_a_doubled_one_deploy_once(victim):
    [trigger] = victim.prefect.post("/automations/filter", json={}).json()
    path = f"/automations/{trigger['id']}"
    victim.prefect.patch(path, json={"enabled": False}).raise_for_status()
    victim.pause_at("after deploy: inspect")
    name = victim.submit_new()
    with victim.paused():
        victim.prefect.patch(path, json={"enabled": True}).raise_for_status()
        for _ in range(2):
            event = {
                "id": str(uuid.uuid4()),
                "occurred": datetime.now(UTC).isoformat(),
                "event": "paddock.submission.created",
                "resource": {"prefect.resource.id": f"paddock.submission.{name}"},
                "payload": {"submission_id": name},
            }
            time.sleep(3)  # Prefect takes a moment to load the trigger again.
            victim.prefect.post("/events", json=[event]).raise_for_status()
        until(lambda: len(victim.flow_runs(name)) > 1, seconds=120)
    victim.assert_recovers(name)
    assert "deploy: no run was under way" in victim.log(name)
    assert victim.log(name).count("deploy: stress check completed") == 1
    assert "Skipped" in {run["state_name"] for run in victim.flow_runs(name)}


def test_people_chat_vote_read_and_submit_while_prefect_is_down(victim):
    other = victim.json("resubmit", victim.resident)["submission_id"]
    victim.settled(other)
    doomed = victim.json("resubmit", victim.resident)["submission_id"]
    victim.settled(doomed)
    [prefect] = victim.processes("paddock.local.prefect_server")
    prefect.suspend()
    try:
        assert victim.chat(other).status_code == 200
        battle = victim.http.post("/battles", json=HELLO).json()["battle_id"]
        assert victim.http.post(f"/battles/{battle}/vote", json={"vote": "a"}).status_code == 200
        assert victim.http.get("/leaderboard").status_code == 200
        assert victim.http.post(f"/models/{doomed}/teardown").status_code == 200
        name = victim.submit_new()
        pair = {"submissions": [victim.resident, other], "limit": 2}
        compared = victim.http.post("/comparisons", json=pair).raise_for_status().json()["id"]
    finally:
        prefect.kill()
    until(lambda: victim.http.get(f"/comparisons/{compared}").is_success, seconds=300)
    victim.tear_down(other)
    victim.assert_recovers(name)


def test_a_run_that_hangs_is_replaced_and_dies_if_it_comes_round(victim):
    victim.pause_at("after profile: sweep")
    name = victim.submit_new()
    with victim.paused() as zombie:
        zombie.suspend()
        until(lambda: victim.info(name)["latencies"], seconds=300)
        zombie.send_signal(signal.SIGCONT)
        until(lambda: not psutil.pid_exists(zombie.pid), seconds=120)
    victim.assert_recovers(name)
    assert "Its heartbeat stopped." in {run["state"]["message"] for run in victim.flow_runs(name)}


def test_the_api_and_the_runner_are_restarted_and_replicas_keep_their_slots(victim):
    victim.pause_at("after deploy: stress check")
    name = victim.submit_new()
    with victim.paused():
        victim.kill("paddock.local.runner")
        victim.kill("paddock.api")
    victim.http = victim.client((victim.home / "admin.key").read_text())
    victim.assert_recovers(name)


def test_a_replica_that_keeps_dying_is_retired_with_the_reason(victim):
    name = victim.submit_new()
    victim.assert_recovers(name)
    for _ in range(4):
        victim.await_answer(name)
        victim.kill("gpu.server", but=victim.residents_replica)
    until(lambda: victim.info(name)["status"] == "inactive", seconds=120)
    assert "its replica died 4 times" in victim.settled(name)["history"][-1]["reason"]
    assert len(victim.replicas()) == 1


def test_a_build_that_keeps_dying_fails_with_the_reason(victim):
    place = f"after {STAGES['quantize']}"
    victim.pause_at(place)
    name = victim.submit_new()
    for _ in range(4):
        with victim.paused() as run:
            run.kill()
        victim.pause_at(place)
    failure = victim.settled(name)["failure"]
    assert (failure["stage"], "killed" in failure["cause"]) == ("quantize", True)
    until(lambda: len([*victim.home.glob("artifacts/*"), *victim.home.glob("building/*")]) == 1)


def test_neither_prefect_nor_a_replica_is_a_way_around_the_keys(victim):
    assert httpx.post(f"{victim.prefect_url}/api/block_documents/filter").status_code == 401
    [replica] = victim.processes("gpu.server")
    [socket] = replica.net_connections()
    name = replica.cmdline()[replica.cmdline().index("--name") + 1]
    url = f"http://127.0.0.1:{socket.laddr.port}/v1/models/{name}:predict"
    digest = replica.cmdline()[replica.cmdline().index("--key-digest") + 1]
    for headers in ({}, {"Authorization": f"Bearer {digest}"}):
        assert httpx.post(url, json={"instances": []}, headers=headers).status_code == 401
