"""The fault matrix: real kills on a whole platform, which must recover unaided."""

import os
import resource
import shutil
import signal
import sqlite3
import time
import uuid
from contextlib import closing
from datetime import UTC, datetime

import httpx
import psutil
import pytest

from tests.support.faults import FaultPlatform
from tests.support.platform import HELLO, processes_of, until

pytestmark = pytest.mark.slow

SETTINGS = {"PADDOCK_LEADERBOARD_INTERVAL": "2", "PADDOCK_STALL_TIMEOUT": "20"}
QUANTIZE = "quantize: download, quantize, upload"
STAGES = [
    QUANTIZE,
    "deploy: wait ready",
    "deploy: stress check",
    "profile: sweep",
    "score: generate",
]
TEARDOWN = "teardown: release replica"


@pytest.fixture(scope="module")
def victim(tmp_path_factory, hub_server):
    platform = FaultPlatform(tmp_path_factory.mktemp("faults"), hub_server, **SETTINGS)
    with platform.running():
        yield platform


@pytest.fixture(autouse=True)
def leave_only_the_resident(victim):
    """So that one test's failure does not fail the next."""
    yield
    shutil.rmtree(victim.home / "pause", ignore_errors=True)
    statuses = victim.http.get("/models/").json()
    victim.tear_down(*{n for n in statuses if statuses[n] != "torndown"} - {victim.resident})


def place(target, stage):
    """A run dies with the stage's work done but not recorded. A replica dies before the work."""
    return f"{'before' if target == 'replica' else 'after'} {stage}"


def kill_at_next_pause(victim, target):
    """Return the place where the flow was paused."""
    with victim.paused() as run:
        if target == "run":
            run.kill()
        elif target == "platform":
            victim.cut_the_power()
        elif run.place.endswith(QUANTIZE):  # A build has no replica yet, so the resident's dies.
            victim.kill("gpu.server")
        else:
            victim.kill("gpu.server", but=victim.residents_replica)
    if target == "platform":
        victim.start()
    return run.place


def vote(victim):
    battle = victim.http.post("/battles", json=HELLO).raise_for_status().json()["battle_id"]
    victim.http.post(f"/battles/{battle}/vote", json={"vote": "a"}).raise_for_status()


def submit_twin(victim):
    """A second submission on the resident's replica."""
    name = victim.http.post(f"/models/{victim.resident}/resubmit").json()["submission_id"]
    victim.settled(name)
    return name


@pytest.mark.parametrize("target", ["run", "replica", "platform"])
def test_a_kill_in_every_stage_loses_nothing_and_leaks_nothing(victim, target):
    places = [place(target, stage) for stage in STAGES]
    victim.pause_at(*places)
    name = victim.submit_new()
    assert {kill_at_next_pause(victim, target) for _ in places} == set(places)
    victim.assert_recovers(name)
    if target != "replica":
        assert "Resuming with 1 weight file" in victim.log(name)
        weights = max(victim.home.glob("artifacts/*/*.safetensors"), key=os.path.getmtime)
        _, second = (s for s in victim.info(name)["stages"] if s["name"].startswith("download"))
        assert weights.stat().st_mtime < datetime.fromisoformat(second["started"]).timestamp()

    victim.pause_at(place(target, TEARDOWN))
    victim.http.post(f"/models/{name}/teardown").raise_for_status()
    kill_at_next_pause(victim, target)
    victim.assert_gone(name)


def test_a_dropped_event_and_then_a_doubled_one_deploy_once(victim):
    [trigger] = victim.prefect.post("/automations/filter", json={}).json()
    path = f"/automations/{trigger['id']}"
    victim.prefect.patch(path, json={"enabled": False}).raise_for_status()
    victim.pause_at("after deploy: inspect")
    name = victim.submit_new()

    def deploy_runs():
        runs = victim.prefect.post(
            "/flow_runs/filter", json={"sort": "ID_DESC", "flows": {"name": {"any_": ["deploy"]}}}
        ).json()
        return [run for run in runs if run["parameters"]["submission_id"] == name]

    def send_event():
        event = {
            "id": str(uuid.uuid4()),
            "occurred": datetime.now(UTC).isoformat(),
            "event": "paddock.submission.created",
            "resource": {"prefect.resource.id": f"paddock.submission.{name}"},
            "payload": {"submission_id": name},
        }
        victim.prefect.post("/events", json=[event]).raise_for_status()

    with victim.paused():
        victim.prefect.patch(path, json={"enabled": True}).raise_for_status()
        while len(deploy_runs()) < 3:  # Prefect drops events until it has reloaded the trigger.
            send_event()
            time.sleep(1)
    victim.assert_recovers(name)
    assert "Restarting deploy: no run is active" in victim.log(name)
    assert victim.log(name).count("deploy: stress check completed") == 1
    assert "Skipped" in {run["state_name"] for run in victim.flow_runs(name)}


def test_people_chat_vote_read_and_submit_while_prefect_is_down(victim):
    other = submit_twin(victim)
    doomed = submit_twin(victim)
    [prefect] = victim.processes("paddock.local.prefect_server")
    prefect.suspend()
    try:
        assert victim.chat(other).status_code == 200
        vote(victim)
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


def test_a_run_that_hangs_is_replaced_and_kills_itself_if_it_resumes(victim):
    victim.pause_at("after profile: sweep")
    name = victim.submit_new()
    with victim.paused() as frozen:
        frozen.suspend()
        until(lambda: victim.info(name)["latencies"], seconds=300)
        frozen.send_signal(signal.SIGCONT)
        until(lambda: not psutil.pid_exists(frozen.pid), seconds=120)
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


def test_neither_prefect_nor_a_replica_is_a_way_around_the_keys(victim):
    assert httpx.post(f"{victim.prefect_url}/api/block_documents/filter").status_code == 401
    [replica] = victim.processes("gpu.server")
    [socket] = replica.net_connections()
    name = replica.cmdline()[replica.cmdline().index("--name") + 1]
    url = f"http://127.0.0.1:{socket.laddr.port}/v1/models/{name}:predict"
    digest = replica.cmdline()[replica.cmdline().index("--key-digest") + 1]
    for headers in ({}, {"Authorization": f"Bearer {digest}"}):
        assert httpx.post(url, json={"instances": []}, headers=headers).status_code == 401


def test_an_idle_platform_starts_no_run_and_writes_nothing_until_somebody_votes(victim):
    def is_idle():
        files = [victim.home / "ledger.db-wal", victim.home / "prefect/prefect.db-wal"]
        before = [file.stat().st_mtime_ns for file in files]
        time.sleep(7)  # three checks of each kind
        return before == [file.stat().st_mtime_ns for file in files]

    submit_twin(victim)
    until(is_idle, seconds=120)
    deployments = victim.prefect.post("/deployments/filter").json()
    assert [each["active"] for found in deployments for each in found["schedules"]] == [True] * 2
    before = victim.http.get("/latest_leaderboard").json()["votes"]
    vote(victim)
    until(lambda: victim.http.get("/latest_leaderboard").json()["votes"] == before + 1)


def test_a_run_with_a_heartbeat_and_no_progress_is_replaced(victim):
    victim.pause_at("before score: classify")
    name = victim.http.post(f"/models/{victim.resident}/resubmit").json()["submission_id"]
    with victim.paused() as run:
        until(lambda: not psutil.pid_exists(run.pid), seconds=180)
    assert {each["outcome"] for each in victim.settled(name)["runs"]} == {"completed"}
    assert "score resumes in" in victim.log(name)


def test_a_ledger_that_cannot_be_written_gives_503_and_shows_in_health_and_metrics(victim):
    submit_twin(victim)
    [api] = victim.processes("paddock.api")
    battle = victim.http.post("/battles", json=HELLO).json()["battle_id"]
    api.rlimit(resource.RLIMIT_FSIZE, (1, resource.RLIM_INFINITY))
    try:
        refused = victim.http.post(f"/battles/{battle}/vote", json={"vote": "a"})
        assert (refused.status_code, "its disk has room" in refused.text) == (503, True)
        chat = {"model": victim.resident, "messages": [{"role": "user", "content": "Hello!"}]}
        until(lambda: victim.http.post("/v1/chat/completions", json=chat).status_code == 503, 30)
        until(lambda: httpx.get(f"{victim.url}/health").status_code == 503, seconds=30)
        assert httpx.get(f"{victim.url}/health/live").status_code == 200
        assert "paddock_ledger_writable 0.0" in victim.http.get("/metrics").text
    finally:
        api.rlimit(resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY, resource.RLIM_INFINITY))
    assert victim.http.post(f"/battles/{battle}/vote", json={"vote": "a"}).status_code == 200
    until(lambda: httpx.get(f"{victim.url}/health").status_code == 200, seconds=30)


def test_work_goes_on_after_ctrl_c_and_old_logs_and_runs_are_removed(victim):
    log = victim.home / "services/runner.log"
    with log.open("ab") as file:
        file.write(b"x" * 20_000_000)
    until(lambda: sum(p.stat().st_size for p in log.parent.glob("runner*.log")) < 10**7, seconds=60)
    old, new = (victim.create_run({"type": "FAILED"}).json()["id"] for _ in range(2))

    victim.pause_at(f"before {QUANTIZE}")
    name = victim.submit_new()
    with victim.paused():
        assert victim.stop() == 0
    assert processes_of(victim.home) == []
    with closing(sqlite3.connect(victim.home / "prefect/prefect.db")) as db, db:
        db.execute(
            "UPDATE flow_run SET end_time = '2020-01-01 00:00:00.000000' WHERE id = ?", [old]
        )

    victim.start()
    victim.await_answer(victim.resident)
    victim.assert_recovers(name)

    def taken_slots():
        limits = victim.prefect.post("/v2/concurrency_limits/filter", json={}).json()
        return sum(limit["active_slots"] for limit in limits)

    until(lambda: taken_slots() == 0, seconds=60)
    until(lambda: victim.prefect.get(f"/flow_runs/{old}").status_code == 404, seconds=60)
    assert victim.prefect.get(f"/flow_runs/{new}").status_code == 200


def test_a_start_after_the_launcher_alone_was_killed_replaces_its_processes(victim):
    left_behind = victim.processes("paddock.api")
    victim.stop(signal.SIGKILL)
    victim.start()
    assert not set(left_behind) & set(victim.processes())
    while (answer := victim.chat(victim.resident)).status_code != 200:
        assert (answer.status_code, "Retry-After" in answer.headers) == (503, True)
        time.sleep(0.2)
