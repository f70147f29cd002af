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
def faulty(tmp_path_factory, hub_server):
    platform = FaultPlatform(tmp_path_factory.mktemp("faults"), hub_server, **SETTINGS)
    with platform.running():
        yield platform


@pytest.fixture(autouse=True)
def leave_only_the_bystander(faulty):
    """Tear down all but the long-lived submission, so that one test cannot fail the next."""
    yield
    shutil.rmtree(faulty.home / "pause", ignore_errors=True)
    statuses = faulty.http.get("/models/").json()
    faulty.tear_down(*{n for n in statuses if statuses[n] != "torndown"} - {faulty.bystander})


def place(target, stage):
    """A run dies with the stage's work done but not recorded. A replica dies before the work."""
    return f"{'before' if target == 'replica' else 'after'} {stage}"


def kill_at_next_pause(faulty, target):
    """Return the place where the flow was paused."""
    with faulty.paused() as run:
        if target == "run":
            run.kill()
        elif target == "platform":
            faulty.cut_the_power()
        elif run.place.endswith(QUANTIZE):  # A build has no replica yet, so the bystander's dies.
            faulty.kill("gpu.server")
        else:
            faulty.kill("gpu.server", but=faulty.bystanders_replica)
    if target == "platform":
        faulty.start()
    return run.place


def vote(faulty):
    battle = faulty.http.post("/battles", json=HELLO).raise_for_status().json()["battle_id"]
    faulty.http.post(f"/battles/{battle}/vote", json={"vote": "a"}).raise_for_status()


def submit_twin(faulty):
    """A second submission on the bystander's replica."""
    name = faulty.http.post(f"/models/{faulty.bystander}/resubmit").json()["submission_id"]
    faulty.settled(name)
    return name


@pytest.mark.parametrize("target", ["run", "replica", "platform"])
def test_a_kill_in_every_stage_loses_nothing_and_leaks_nothing(faulty, target):
    places = [place(target, stage) for stage in STAGES]
    faulty.pause_at(*places)
    name = faulty.submit_new()
    assert {kill_at_next_pause(faulty, target) for _ in places} == set(places)
    faulty.assert_recovers(name)
    if target != "replica":
        assert "Resuming with 1 weight file" in faulty.log(name)
        weights = max(faulty.home.glob("artifacts/*/*.safetensors"), key=os.path.getmtime)
        _, second = (s for s in faulty.info(name)["stages"] if s["name"].startswith("download"))
        assert weights.stat().st_mtime < datetime.fromisoformat(second["started"]).timestamp()

    faulty.pause_at(place(target, TEARDOWN))
    faulty.http.post(f"/models/{name}/teardown").raise_for_status()
    kill_at_next_pause(faulty, target)
    faulty.assert_gone(name)


def test_a_dropped_event_and_then_a_doubled_one_deploy_once(faulty):
    [trigger] = faulty.prefect.post("/automations/filter", json={}).json()
    path = f"/automations/{trigger['id']}"
    faulty.prefect.patch(path, json={"enabled": False}).raise_for_status()
    faulty.pause_at("after deploy: inspect")
    name = faulty.submit_new()

    def deploy_runs():
        runs = faulty.prefect.post(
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
        faulty.prefect.post("/events", json=[event]).raise_for_status()

    with faulty.paused():
        faulty.prefect.patch(path, json={"enabled": True}).raise_for_status()
        while len(deploy_runs()) < 3:  # Prefect drops events until it has reloaded the trigger.
            send_event()
            time.sleep(1)
    faulty.assert_recovers(name)
    assert "Restarting deploy: no run is active" in faulty.log(name)
    assert faulty.log(name).count("deploy: stress check completed") == 1
    assert "Skipped" in {run["state_name"] for run in faulty.flow_runs(name)}


def test_people_chat_vote_read_and_submit_while_prefect_is_down(faulty):
    other = submit_twin(faulty)
    doomed = submit_twin(faulty)
    [prefect] = faulty.processes("paddock.local.prefect_server")
    prefect.suspend()
    try:
        assert faulty.chat(other).status_code == 200
        vote(faulty)
        assert faulty.http.get("/leaderboard").status_code == 200
        assert faulty.http.post(f"/models/{doomed}/teardown").status_code == 200
        name = faulty.submit_new()
        pair = {"submissions": [faulty.bystander, other], "limit": 2}
        compared = faulty.http.post("/comparisons", json=pair).raise_for_status().json()["id"]
    finally:
        prefect.kill()
    until(lambda: faulty.http.get(f"/comparisons/{compared}").is_success, seconds=300)
    faulty.tear_down(other)
    faulty.assert_recovers(name)


def test_a_run_that_hangs_is_replaced_and_kills_itself_if_it_resumes(faulty):
    faulty.pause_at("after profile: sweep")
    name = faulty.submit_new()
    with faulty.paused() as frozen:
        frozen.suspend()
        until(lambda: faulty.info(name)["latencies"], seconds=300)
        frozen.send_signal(signal.SIGCONT)
        until(lambda: not psutil.pid_exists(frozen.pid), seconds=120)
    faulty.assert_recovers(name)
    assert "Its heartbeat stopped." in {run["state"]["message"] for run in faulty.flow_runs(name)}


def test_the_api_and_the_runner_are_restarted_and_replicas_keep_their_slots(faulty):
    faulty.pause_at("after deploy: stress check")
    name = faulty.submit_new()
    with faulty.paused():
        faulty.kill("paddock.local.runner")
        faulty.kill("paddock.api")
    faulty.http = faulty.client((faulty.home / "admin.key").read_text())
    faulty.assert_recovers(name)


def test_prefect_and_replicas_reject_requests_without_a_key(faulty):
    assert httpx.post(f"{faulty.prefect_url}/api/block_documents/filter").status_code == 401
    [replica] = faulty.processes("gpu.server")
    [socket] = replica.net_connections()
    name = replica.cmdline()[replica.cmdline().index("--name") + 1]
    url = f"http://127.0.0.1:{socket.laddr.port}/v1/models/{name}:predict"
    digest = replica.cmdline()[replica.cmdline().index("--key-digest") + 1]
    for headers in ({}, {"Authorization": f"Bearer {digest}"}):
        assert httpx.post(url, json={"instances": []}, headers=headers).status_code == 401


def test_an_idle_platform_starts_no_run_and_writes_nothing_until_somebody_votes(faulty):
    def is_idle():
        files = [faulty.home / "ledger.db-wal", faulty.home / "prefect/prefect.db-wal"]
        before = [file.stat().st_mtime_ns for file in files]
        time.sleep(7)  # three checks of each kind
        return before == [file.stat().st_mtime_ns for file in files]

    submit_twin(faulty)
    until(is_idle, seconds=120)
    deployments = faulty.prefect.post("/deployments/filter").json()
    assert [each["active"] for found in deployments for each in found["schedules"]] == [True] * 2
    before = faulty.http.get("/latest_leaderboard").json()["votes"]
    vote(faulty)
    until(lambda: faulty.http.get("/latest_leaderboard").json()["votes"] == before + 1)


def test_a_run_with_a_heartbeat_and_no_progress_is_replaced(faulty):
    faulty.pause_at("before score: classify")
    name = faulty.http.post(f"/models/{faulty.bystander}/resubmit").json()["submission_id"]
    with faulty.paused() as run:
        until(lambda: not psutil.pid_exists(run.pid), seconds=180)
    assert {each["outcome"] for each in faulty.settled(name)["runs"]} == {"completed"}
    assert "score resumes in" in faulty.log(name)


def test_a_ledger_that_cannot_be_written_gives_503_and_shows_in_health_and_metrics(faulty):
    submit_twin(faulty)
    [api] = faulty.processes("paddock.api")
    battle = faulty.http.post("/battles", json=HELLO).json()["battle_id"]
    api.rlimit(resource.RLIMIT_FSIZE, (1, resource.RLIM_INFINITY))
    try:
        refused = faulty.http.post(f"/battles/{battle}/vote", json={"vote": "a"})
        assert (refused.status_code, "its disk has room" in refused.text) == (503, True)
        chat = {"model": faulty.bystander, "messages": [{"role": "user", "content": "Hello!"}]}
        until(lambda: faulty.http.post("/v1/chat/completions", json=chat).status_code == 503, 30)
        until(lambda: httpx.get(f"{faulty.url}/health").status_code == 503, seconds=30)
        assert httpx.get(f"{faulty.url}/health/live").status_code == 200
        assert "paddock_ledger_writable 0.0" in faulty.http.get("/metrics").text
    finally:
        api.rlimit(resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY, resource.RLIM_INFINITY))
    assert faulty.http.post(f"/battles/{battle}/vote", json={"vote": "a"}).status_code == 200
    until(lambda: httpx.get(f"{faulty.url}/health").status_code == 200, seconds=30)


def test_work_goes_on_after_ctrl_c_and_old_logs_and_runs_are_removed(faulty):
    log = faulty.home / "services/runner.log"
    with log.open("ab") as file:
        file.write(b"x" * 20_000_000)
    until(lambda: sum(p.stat().st_size for p in log.parent.glob("runner*.log")) < 10**7, seconds=60)
    old, new = (faulty.create_run({"type": "FAILED"}).json()["id"] for _ in range(2))

    faulty.pause_at(f"before {QUANTIZE}")
    name = faulty.submit_new()
    with faulty.paused():
        assert faulty.stop() == 0
    assert processes_of(faulty.home) == []
    with closing(sqlite3.connect(faulty.home / "prefect/prefect.db")) as db, db:
        db.execute(
            "UPDATE flow_run SET end_time = '2020-01-01 00:00:00.000000' WHERE id = ?", [old]
        )

    faulty.start()
    faulty.await_answer(faulty.bystander)
    faulty.assert_recovers(name)

    def taken_slots():
        limits = faulty.prefect.post("/v2/concurrency_limits/filter", json={}).json()
        return sum(limit["active_slots"] for limit in limits)

    until(lambda: taken_slots() == 0, seconds=60)
    until(lambda: faulty.prefect.get(f"/flow_runs/{old}").status_code == 404, seconds=60)
    assert faulty.prefect.get(f"/flow_runs/{new}").status_code == 200


def test_a_start_after_the_launcher_alone_was_killed_replaces_its_processes(faulty):
    left_behind = faulty.processes("paddock.api")
    faulty.stop(signal.SIGKILL)
    faulty.start()
    assert not set(left_behind) & set(faulty.processes())
    while (answer := faulty.chat(faulty.bystander)).status_code != 200:
        assert (answer.status_code, "Retry-After" in answer.headers) == (503, True)
        time.sleep(0.2)
