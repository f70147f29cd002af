"""What one caller, one large request or many submissions may cost the others. In-process."""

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


def counting(monkeypatch, owner, name):
    calls, real = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args: calls.append(args) or real(*args))
    return calls


def test_a_battle_reads_only_its_two_submissions_however_many_are_deployed(site, monkeypatch):
    ledger, ada = site.context.ledger, site.client(ADA)
    plan = ledger.submissions.get("old-model_v1").plan

    def deploy_another():
        ledger.submissions.update((new := submit(ledger)).id, plan=plan)
        return move(ledger, new, Status.DEPLOYED)

    many = [deploy_another() for _ in range(30)]
    ada.post("/battles", json=HELLO).raise_for_status()
    parsed = counting(monkeypatch, submissions, "parse")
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
    writes = counting(monkeypatch, Database, "write")
    battle = ada.post("/battles", json=HELLO).json()["battle_id"]
    ada.post(f"/battles/{battle}/vote", json={"vote": "a"}).raise_for_status()
    assert len([args for args in writes if "leases" not in args]) == 2 >= len(writes) - 1


@pytest.mark.parametrize(
    ("visitor", "at_once"), [("key", 1), ("fresh cookies", 2), ("fresh user ids", 8)]
)
def test_one_visitors_battles_wait_for_each_other_and_not_the_others(
    site, monkeypatch, visitor, at_once
):
    held, release = [], asyncio.Event()

    class Slow(in_process.Replica):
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
        while len(held) < 2 * at_once:
            await asyncio.sleep(0.01)
        for _ in range(5):
            other = await client("192.0.2.2", headers=others).post("/battles", json=HELLO)
            assert other.status_code == 200
        assert len(held) == 2 * at_once
        release.set()
        assert {each.status_code for each in await flooding} <= {200, 303}
        assert len(held) == 24

    key, others = site.bearer(ADA), site.bearer(Developer(uid="bob"))
    monkeypatch.setattr(Context, "replica", lambda *_: Slow())
    asyncio.run(asyncio.wait_for(crowd(), 120))


def test_a_failed_wake_is_told_to_who_waits_and_not_to_who_comes_later(site, monkeypatch):
    def fail(*_):
        raise ReplicaError("It did not load.")

    def fail_a_wake():
        before = len(ledger.logs.lines("old-model_v1"))
        assert ada.post("/models/old-model_v1/chat", json=HELLO).status_code == 503
        until(lambda: len(ledger.logs.lines("old-model_v1")) > before, seconds=60)

    ledger, ada = site.context.ledger, site.client(ADA)
    [key] = ledger.slots.awake()
    ledger.slots.mark(key, Occupant.JOB)
    monkeypatch.setattr(replicas, "start", fail)
    monkeypatch.setattr(replicas, "_wakes", {})
    fail_a_wake()
    assert "It did not load" in ada.post("/models/old-model_v1/chat", json=HELLO).text
    fail_a_wake()
    monkeypatch.setattr(time, "monotonic", lambda real=time.monotonic: real() + 60)
    fail_a_wake()


def test_conversations_of_different_files_stay_apart_and_those_of_a_grown_file_together(site):
    def clusters_after(*rows):
        content = "\n".join(["a,b,winner,prompt", *rows])
        admin.post("/votes/import?cluster=prompt", content=content).raise_for_status()
        return len({vote[3] for vote in site.context.ledger.arena.votes()}) - 1  # but the battle's

    admin, first = site.client(ADMIN), ["p,q,a,1", "p,q,b,1", "p,q,a,2"]
    assert clusters_after(*first) == 2
    assert clusters_after("r,s,a,1", "r,s,tie,2") == 4
    assert clusters_after(*first, "p,q,tie,2", "p,q,a,3") == 5


@pytest.mark.parametrize("status", [503, 401, None])
def test_what_the_ledger_has_accepted_stays_queued_whatever_prefect_says(site, monkeypatch, status):
    def refuse(*_, **__):
        request = httpx.Request("POST", "http://prefect/api/flow_runs")
        if status is None:
            raise httpx.ConnectError("refused")
        httpx.Response(status, request=request).raise_for_status()

    admin, ledger = site.client(ADMIN), site.context.ledger
    monkeypatch.setattr(dispatch, "run_deployment", refuse)
    pair = {"submissions": ["old-model_v1", "old-model_v2"]}
    ids = [
        admin.post(p, json=pair).raise_for_status().json()["id"]
        for p in ("/comparisons", "/judgings")
    ]
    admin.post("/rankers/1/resume").raise_for_status()
    for read in (
        *(lambda i=i: ledger.judge_runs.get(i) for i in ids),
        lambda: ledger.rankers.get(1),
    ):
        until(lambda read=read: "Prefect" in read().detail, seconds=60)
        assert read().outcome == "queued"
