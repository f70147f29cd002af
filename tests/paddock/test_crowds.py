"""Behaviour under load: a busy caller or many submissions must not slow down everyone else."""

import asyncio
import re
import time
from uuid import uuid4

import httpx
import pytest

from blocks.ledger import submissions
from blocks.ledger.sql.database import Database
from domain.deployment.gpu_slots import Occupant
from domain.errors import ReplicaError
from domain.submission.lifecycle import Status
from domain.submission.submission import ADMIN, Developer
from services.context import Context
from services.runs import dispatch
from services.serving import replicas
from tests.support import in_process
from tests.support.in_process import ADA
from tests.support.ledger import move, submit
from tests.support.platform import HELLO, until


def record_calls(monkeypatch, owner, name):
    calls = []
    original = getattr(owner, name)

    def spy(*args):
        calls.append(args)
        return original(*args)

    monkeypatch.setattr(owner, name, spy)
    return calls


def test_a_battle_reads_only_its_two_submissions_however_many_are_deployed(site, monkeypatch):
    ledger = site.context.ledger
    ada = site.client(ADA)
    plan = ledger.submissions.get("old-model_v1").plan

    def deploy_another():
        new = submit(ledger)
        ledger.submissions.update(new.id, plan=plan)
        return move(ledger, new, Status.DEPLOYED)

    many = [deploy_another() for _ in range(30)]
    ada.post("/battles", json=HELLO).raise_for_status()
    parsed = record_calls(monkeypatch, submissions, "parse")
    ada.post("/battles", json=HELLO).raise_for_status()
    assert len(parsed) == 2

    for each in (*many, ledger.submissions.get("old-model_v2")):
        move(ledger, each, Status.INACTIVE)
    newcomer = deploy_another()
    battle = ada.post("/battles", json=HELLO).json()["battle_id"]
    shown = ada.post(f"/battles/{battle}/vote", json={"vote": "a"}).json()
    assert {shown["submission_a"], shown["submission_b"]} == {"old-model_v1", newcomer.id}


def test_a_battle_with_its_vote_writes_twice(site, monkeypatch):
    monkeypatch.setattr("blocks.ledger.shared_leases.JOIN_SECONDS", 600)
    ada = site.client(ADA)
    ada.post("/battles", json=HELLO).raise_for_status()
    writes = record_calls(monkeypatch, Database, "write")
    battle = ada.post("/battles", json=HELLO).json()["battle_id"]
    ada.post(f"/battles/{battle}/vote", json={"vote": "a"}).raise_for_status()
    assert len([args for args in writes if "leases" not in args]) == 2
    assert len(writes) <= 3  # At most one more, for the lease.


@pytest.mark.parametrize(
    ("visitor", "max_concurrent"), [("key", 1), ("fresh cookies", 2), ("fresh user ids", 8)]
)
def test_one_visitors_battles_queue_without_blocking_other_visitors(
    site, monkeypatch, visitor, max_concurrent
):
    held = []
    release = asyncio.Event()

    class Slow(in_process.FakeReplica):
        async def predict(self, request):
            if "flood" in request.model_dump_json():
                held.append(request)
                await release.wait()
            return await super().predict(request)

    def client(address, **options):
        transport = httpx.ASGITransport(site.app, client=(address, 1))
        return httpx.AsyncClient(transport=transport, base_url="http://paddock", **options)

    async def flood():
        if visitor != "fresh cookies":
            body = {"message": "flood", "user_id": "one" if visitor == "key" else uuid4().hex}
            return await client("192.0.2.1", headers=key).post("/battles", json=body)
        browser = client("192.0.2.1")
        csrf = re.search(r'name="csrf" value="(\w+)"', (await browser.get("/sign-in")).text)[1]
        form = {"csrf": csrf, "conversation": "{}", "message": "flood"}
        return await browser.post("/arena/battles", data=form)

    async def crowd():
        flooding = asyncio.gather(*(flood() for _ in range(12)))
        while len(held) < 2 * max_concurrent:
            await asyncio.sleep(0.01)
        for _ in range(5):
            other = await client("192.0.2.2", headers=others).post("/battles", json=HELLO)
            assert other.status_code == 200
        assert len(held) == 2 * max_concurrent
        release.set()
        assert {each.status_code for each in await flooding} <= {200, 303}
        assert len(held) == 24

    key = site.bearer(ADA)
    others = site.bearer(Developer(uid="bob"))
    monkeypatch.setattr(Context, "replica", lambda *_: Slow())
    asyncio.run(asyncio.wait_for(crowd(), 120))


def test_a_failed_wake_is_reported_to_waiting_callers_but_not_to_later_ones(site, monkeypatch):
    def fail(*_):
        raise ReplicaError("It did not load.")

    def fail_a_wake():
        before = len(ledger.logs.lines("old-model_v1"))
        assert ada.post("/models/old-model_v1/chat", json=HELLO).status_code == 503
        until(lambda: len(ledger.logs.lines("old-model_v1")) > before, seconds=60)

    ledger = site.context.ledger
    ada = site.client(ADA)
    [key] = ledger.slots.awake()
    ledger.slots.mark(key, Occupant.JOB)
    monkeypatch.setattr(replicas, "start", fail)
    monkeypatch.setattr("services.serving.wake._wakes", {})
    fail_a_wake()
    assert "It did not load" in ada.post("/models/old-model_v1/chat", json=HELLO).text
    fail_a_wake()
    monkeypatch.setattr(time, "monotonic", lambda real=time.monotonic: real() + 60)
    fail_a_wake()


def test_imported_conversations_are_separate_per_file_but_shared_when_a_file_grows(site):
    def clusters_after(*rows):
        content = "\n".join(["a,b,winner,prompt", *rows])
        admin.post("/votes/import?cluster=prompt", content=content).raise_for_status()
        clusters = {vote[3] for vote in site.context.ledger.arena.votes()}
        return len(clusters) - 1  # The seeded battle has a cluster too.

    admin = site.client(ADMIN)
    first = ["p,q,a,1", "p,q,b,1", "p,q,a,2"]
    assert clusters_after(*first) == 2
    assert clusters_after("r,s,a,1", "r,s,tie,2") == 4
    assert clusters_after(*first, "p,q,tie,2", "p,q,a,3") == 5


@pytest.mark.parametrize("status", [503, 401, None])
def test_accepted_work_stays_queued_when_prefect_fails(site, monkeypatch, status):
    def refuse(*_, **__):
        request = httpx.Request("POST", "http://prefect/api/flow_runs")
        if status is None:
            raise httpx.ConnectError("refused")
        httpx.Response(status, request=request).raise_for_status()

    def assert_stays_queued(get, key):
        until(lambda: "Prefect" in get(key).detail, seconds=60)
        assert get(key).outcome == "queued"

    admin = site.client(ADMIN)
    ledger = site.context.ledger
    monkeypatch.setattr(dispatch, "run_deployment", refuse)
    pair = {"submissions": ["old-model_v1", "old-model_v2"]}
    comparison = admin.post("/comparisons", json=pair).raise_for_status().json()
    judging = admin.post("/judgings", json=pair).raise_for_status().json()
    admin.post("/rankers/1/resume").raise_for_status()
    assert_stays_queued(ledger.judge_runs.get, comparison["id"])
    assert_stays_queued(ledger.judge_runs.get, judging["id"])
    assert_stays_queued(ledger.rankers.get, 1)
