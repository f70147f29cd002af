"""A platform that is idle, busy, or has one part that hangs. Nobody helps it."""

import asyncio
import json
import resource
import sqlite3
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from datetime import timedelta

import httpx
import psutil
import pytest
from prefect.settings import PREFECT_API_AUTH_STRING, PREFECT_API_URL, temporary_settings

from blocks.ledger.locks import Locks
from blocks.settings import Settings
from domain.errors import Outage, PaddockError
from flows.support import stalled
from services.context import Context
from services.runs import dispatch
from tests.support.checkpoints import save_model
from tests.support.faults import Victim
from tests.support.platform import HELLO, until
from tests.support.servers import free_port

pytestmark = pytest.mark.slow

SETTINGS = {
    "PADDOCK_RECONCILE_INTERVAL": "2",
    "PADDOCK_LEADERBOARD_INTERVAL": "2",
    "PADDOCK_STALL_TIMEOUT": "25",
    "PADDOCK_UNVOTED_BATTLE_TTL": "20",
    "PADDOCK_MAX_REQUESTS_PER_REPLICA": "100",
    "PADDOCK_SLOTS": "",
    "PADDOCK_MEMORY_GB": "2.5",
    "PADDOCK_MIN_AWAKE": "0",
    "HF_HUB_DISABLE_XET": "0",
}
LATER = {"type": "SCHEDULED", "state_details": {"scheduled_time": "2100-01-01T00:00:00Z"}}


@pytest.fixture(scope="module")
def victim(tmp_path_factory, hub_server):
    with Victim(tmp_path_factory.mktemp("stalls"), hub_server, **SETTINGS).running() as running:
        running.rival = running.submit_new()
        running.settled(running.rival)
        yield running


@contextmanager
def inside(victim, login=None, url=None):
    """Gives the world as a flow on that platform has it."""
    settings = {
        PREFECT_API_URL: f"{url or victim.prefect_url}/api",
        PREFECT_API_AUTH_STRING: login or (victim.home / "prefect.key").read_text(),
    }
    with temporary_settings(settings):
        yield Context.configured(Settings(home=victim.home))


def create_run(victim, state):
    deployment = victim.prefect.get("/deployments/name/submit/default").json()["id"]
    body = {"state": state, "parameters": {"model_repo": "a/b"}}
    return victim.prefect.post(f"/deployments/{deployment}/create_flow_run", json=body)


def vote(victim):
    battle = victim.http.post("/battles", json=HELLO).raise_for_status().json()["battle_id"]
    victim.http.post(f"/battles/{battle}/vote", json={"vote": "a"}).raise_for_status()
    return battle


def test_an_idle_platform_starts_no_run_and_writes_nothing_until_somebody_votes(victim):
    def rests():
        files = [victim.home / "ledger.db-wal", victim.home / "prefect/prefect.db-wal"]
        before = [file.stat().st_mtime_ns for file in files]
        time.sleep(9)  # four checks of each kind
        return before == [file.stat().st_mtime_ns for file in files]

    until(rests, seconds=120)
    deployments = victim.prefect.post("/deployments/filter").json()
    assert [each["active"] for found in deployments for each in found["schedules"]] == [True] * 2
    vote(victim)
    until(lambda: victim.http.get("/latest_leaderboard").json()["votes"] == 1, seconds=120)
    victim.unvoted = victim.http.post("/battles", json=HELLO).json()["battle_id"]


def test_prefect_takes_every_run_whoever_else_writes(victim):
    with ThreadPoolExecutor(10) as pool:
        answers = list(pool.map(lambda _: create_run(victim, LATER), range(30)))
    for answer in (each for each in answers if each.is_success):
        victim.prefect.delete(f"/flow_runs/{answer.json()['id']}")
    assert [answer.status_code for answer in answers] == [201] * 30


def test_only_a_transport_error_or_a_5xx_is_an_outage(victim):
    with inside(victim, login="admin:wrong"), pytest.raises(PaddockError, match="401") as refused:
        dispatch.start_judging("any")
    assert not isinstance(refused.value, Outage)
    with inside(victim, url=f"http://127.0.0.1:{free_port()}"), pytest.raises(Outage):
        dispatch.start_judging("any")


def test_the_doctor_checks_prefect(victim):
    def finding():
        findings = json.loads(victim.cli("doctor", "--json", **victim.variables).stdout)
        return {each["check"]: each for each in findings}["prefect"]

    assert finding()["ok"]
    login = (key := victim.home / "prefect.key").read_text()
    key.write_text("admin:wrong")
    try:
        assert "401" in finding()["detail"]
    finally:
        key.write_text(login)


def test_a_run_that_completes_while_reconcile_looks_is_not_taken_for_dead(victim, monkeypatch):
    def beating(locks, real=Locks.live_runs):
        (victim.home / "paused").unlink()
        run.wait(timeout=120)
        return real(locks)

    victim.pause_at("after score: store")
    victim.http.post(f"/models/{victim.rival}/evaluate").raise_for_status()
    with suppress(FileNotFoundError), victim.paused() as run, inside(victim) as context:
        monkeypatch.setattr(Locks, "live_runs", beating)
        assert stalled.bury_zombies(context) == []
    victim.settled(victim.rival)
    assert "CRASHED" not in {each["state_type"] for each in victim.flow_runs(victim.rival)}


def test_nor_is_a_long_run_that_has_ended_and_has_yet_to_tell_prefect(victim, monkeypatch):
    monkeypatch.setattr(stalled, "SILENCE", timedelta())
    ended, dead = (create_run(victim, {"type": "RUNNING"}).json()["id"] for _ in range(2))
    with inside(victim) as context:
        with context.ledger.locks.heartbeat(ended, print):
            pass
        buried = stalled.bury_zombies(context)
    victim.prefect.delete(f"/flow_runs/{ended}")
    assert (ended in buried, dead in buried) == (False, True)


def test_asking_for_an_evaluation_25_times_makes_one_run_of_each_flow(victim):
    before = len(victim.flow_runs(victim.rival))
    with inside(victim) as context, context.ledger.locks.hold("heavy", "a test"):
        profile = f"profile:None:{victim.rival}"
        with context.ledger.locks.hold(profile, "a test"):
            for _ in range(25):
                victim.http.post(f"/models/{victim.rival}/evaluate").raise_for_status()
            until(lambda: "score: waiting for a test" in victim.log(victim.rival), seconds=120)
    victim.settled(victim.rival)
    assert len(victim.flow_runs(victim.rival)) == before + 2


def test_a_stopped_replica_with_270_abandoned_chats_harms_no_other_and_heals(victim):
    async def abandon():
        options = {"base_url": victim.url, "headers": victim.http.headers, "timeout": 8}
        async with httpx.AsyncClient(**options, limits=httpx.Limits(max_connections=None)) as http:
            path = f"/models/{victim.resident}/chat"
            chats = [http.post(path, json=HELLO) for _ in range(270)]
            return await asyncio.gather(*chats, return_exceptions=True)

    def waiting():
        [api] = victim.processes("paddock.api")
        return [each for each in api.net_connections() if each.raddr and each.raddr.port == port]

    entry = victim.home / f"replicas/{victim.residents_replica}.json"
    port = json.loads(entry.read_text())["port"]
    with inside(victim) as context, context.ledger.locks.hold("reconcile", "a test"):
        for process in victim.listening_on(port):
            process.suspend()
        answers = asyncio.run(abandon())
        assert len([each for each in answers if isinstance(each, httpx.Response)]) >= 100
        assert {each.status_code for each in answers if isinstance(each, httpx.Response)} == {429}
        until(lambda: not waiting(), seconds=10)
        assert victim.chat(victim.rival).status_code == 200
        assert "does not answer" in victim.chat(victim.resident).text
    victim.await_answer(victim.resident)
    assert "The replica does not answer" in victim.log(victim.resident)


def test_a_replica_that_hangs_in_its_stress_check_is_replaced(victim):
    victim.pause_at("before deploy: stress check")
    name = victim.submit_new()
    with victim.paused():
        newest = max(victim.home.glob("replicas/*.json"), key=lambda path: path.stat().st_mtime)
        for process in victim.listening_on(json.loads(newest.read_text())["port"]):
            process.suspend()
    victim.assert_recovers(name, live=3)
    victim.tear_down(name)


def test_a_run_that_beats_and_makes_no_progress_is_replaced(victim):
    victim.pause_at("before score: classify")
    victim.http.post(f"/models/{victim.rival}/evaluate").raise_for_status()
    with victim.paused() as run:
        until(lambda: not psutil.pid_exists(run.pid), seconds=180)
    assert {each["outcome"] for each in victim.settled(victim.rival)["runs"]} == {"completed"}
    assert "score resumes in" in victim.log(victim.rival)


def test_sixteen_submissions_that_wait_for_a_build_hold_up_no_resubmission(
    victim, hub_server, tmp_path
):
    repo = hub_server.publish("stalls/slow", save_model(tmp_path, seed=50))
    with inside(victim) as context, context.ledger.locks.hold("heavy", "a test"):
        names = [victim.submit("stalls/slow") for _ in range(16)]
        for name in names:
            victim.in_stage(name, "quantize")
        again = victim.http.post(f"/models/{victim.resident}/resubmit").json()["submission_id"]
        until(lambda: victim.info(again)["status"] == "deployed", seconds=120)

        deferred = next(name for name in names if "another follows" in victim.log(name))
        for name in {*names, again} - {deferred}:
            victim.http.post(f"/models/{name}/teardown").raise_for_status()
        repo.xet_outages = 1
    assert victim.settled(deferred)["status"] == "deployed"
    assert "The download of model.safetensors from stalls/slow failed" in victim.log(deferred)
    assert "no run was under way" not in victim.log(deferred)
    victim.tear_down(*names, again)


def test_replicas_are_admitted_by_the_memory_that_they_need(victim, tmp_path):
    def awake():
        return {name for each in victim.json("slots")["holders"] for name in each["submissions"]}

    assert awake() == {victim.resident, victim.rival}
    # Its KV cache takes a gigabyte, so it has room for only one of the two beside it.
    large = victim.submit(save_model(tmp_path, head_dim=1024, num_key_value_heads=4))
    victim.settled(large)
    for name in (victim.resident, victim.rival, large):
        victim.await_answer(name)
    assert awake() == {victim.rival, large}
    victim.tear_down(large)
    victim.await_answer(victim.resident)


def test_a_battle_without_a_vote_expires_and_one_with_a_vote_stays(victim):
    victim.start_by_hand("reconcile")
    with closing(sqlite3.connect(victim.home / "ledger.db")) as db:
        until(lambda: db.execute("SELECT count(*) FROM battles").fetchone() == (1,), seconds=60)
    late = victim.http.post(f"/battles/{victim.unvoted}/vote", json={"vote": "a"})
    assert (late.status_code, "expired" in late.text) == (404, True)


def test_a_large_file_of_votes_is_imported_whole_or_refused_by_line(victim):
    def send(content):
        return victim.http.post("/votes/import", content=content)

    rows = "model_a,model_b,winner\n" + f"{'x' * 200},y,model_a\n" * 6000
    refused = send(rows + "x,y,maybe")
    assert (refused.status_code, "line 6002" in refused.text) == (422, True)
    assert send(rows).json()["added"] == 6000


def test_a_ledger_that_cannot_be_written_gives_503_and_shows_in_health_and_metrics(victim):
    [api] = victim.processes("paddock.api")
    battle = victim.http.post("/battles", json=HELLO).json()["battle_id"]
    api.rlimit(resource.RLIMIT_FSIZE, (1, resource.RLIM_INFINITY))
    try:
        refused = victim.http.post(f"/battles/{battle}/vote", json={"vote": "a"})
        assert (refused.status_code, "its disk has room" in refused.text) == (503, True)
        chat = {"model": victim.rival, "messages": [{"role": "user", "content": "Hello!"}]}
        until(lambda: victim.http.post("/v1/chat/completions", json=chat).status_code == 503, 30)
        until(lambda: httpx.get(f"{victim.url}/health").status_code == 503, seconds=30)
        assert httpx.get(f"{victim.url}/health/live").status_code == 200
        assert "paddock_ledger_writable 0.0" in victim.http.get("/metrics").text
    finally:
        api.rlimit(resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY, resource.RLIM_INFINITY))
    assert victim.http.post(f"/battles/{battle}/vote", json={"vote": "a"}).status_code == 200
    until(lambda: httpx.get(f"{victim.url}/health").status_code == 200, seconds=30)


def test_logs_are_rotated_and_prefect_forgets_old_runs(victim):
    log = victim.home / "services/runner.log"
    with log.open("ab") as file:
        file.write(b"x" * 20_000_000)
    until(lambda: sum(p.stat().st_size for p in log.parent.glob("runner*.log")) < 10**7, seconds=60)

    old, new = (create_run(victim, {"type": "FAILED"}).json()["id"] for _ in range(2))
    victim.stop()
    with closing(sqlite3.connect(victim.home / "prefect/prefect.db")) as db, db:
        db.execute(
            "UPDATE flow_run SET end_time = '2020-01-01 00:00:00.000000' WHERE id = ?", [old]
        )
    victim.start()
    until(lambda: victim.prefect.get(f"/flow_runs/{old}").status_code == 404, seconds=60)
    assert victim.prefect.get(f"/flow_runs/{new}").status_code == 200


def test_of_a_long_queue_behind_a_limit_only_the_first_keep_asking(victim):
    deployment = victim.prefect.get("/deployments/name/leaderboard/default").json()["id"]

    def tries():
        states = (victim.prefect.get("/flow_run_states/", params={"flow_run_id": id}) for id in ids)
        return [str(each.json()).count("AwaitingConcurrencySlot") for each in states]

    with inside(victim) as context, context.ledger.locks.hold("leaderboard", "a test"):
        path = f"/deployments/{deployment}/create_flow_run"
        ids = [victim.prefect.post(path, json={}).json()["id"] for _ in range(6)]
        until(lambda: max(tries()) >= 3, seconds=120)
        assert tries()[-1] <= 1
    until(lambda: victim.prefect.get(f"/flow_runs/{ids[-1]}").json()["state_type"] == "COMPLETED")
