"""The app in this process, on real rows. Only Prefect and the replica are stand-ins."""

import re
import shutil
import socket
import sqlite3
from contextlib import closing
from dataclasses import replace
from types import SimpleNamespace
from uuid import uuid4

import pytest
from fastapi.routing import iter_route_contexts
from fastapi.testclient import TestClient

from blocks.ledger.sql.database import connect, now
from blocks.settings import Settings
from domain.arena.battle import Battle
from domain.chat.conversation import Candidate, Conversation, ReplicaRequest, Reply
from domain.chat.prompt import render
from domain.deployment.gpu_slots import Occupant
from domain.evaluation.judging import JudgingRequest, Ruling
from domain.submission.lifecycle import Status
from domain.submission.submission import ADMIN, Developer, Outcome
from paddock.api.app import create_app
from services.context import Context
from services.evaluation import judge_requests
from services.runs import dispatch
from services.serving import replicas
from tests.support.homes import home_with_a_submission
from tests.support.ledger import move, submit

ADA = Developer(uid="ada")
CHAT = Conversation().followed_by("user", "Hello!")


class Replica:
    async def predict(self, request):
        request = ReplicaRequest.parse_json(request.model_dump_json())
        texts = request.texts or ["Hello."]
        return Reply(
            model_output=texts[0],
            model_input=render(request.formatter, request.conversation),
            reward_input=None,
            input_tokens=1,
            candidates=[Candidate(text=t, score=0, tokens=1, finish="stop") for t in texts],
        )


def open_battle(context, owner="ada", voter="v"):
    people = {"developer_uid": owner, "voter": voter, "a": "old-model_v1", "b": "old-model_v2"}
    texts = {"conversation_id": "c", "conversation": CHAT, "reply_a": "A", "reply_b": "B"}
    context.ledger.arena.open(battle := Battle(id=uuid4().hex, timestamp=now(), **people, **texts))
    return battle.id


@pytest.fixture(scope="module")
def furnished(tmp_path_factory, tiny):
    """Ada's rows, and their ids by the names of path parameters. No run is open: logs end."""
    context, first = home_with_a_submission(tmp_path_factory.mktemp("furnished"), tiny)
    ledger = context.ledger
    second, failed = (submit(ledger, ADA, model_repo="old/model") for _ in range(2))
    ledger.submissions.update(second.id, plan=first.plan)
    move(ledger, second, Status.DEPLOYED)
    move(ledger, failed, Status.FAILED)
    for name, run in ledger.runs.open_runs():
        ledger.runs.begin_run(name, run.flow, run.flow)
        ledger.runs.end_run(run.flow, Outcome.COMPLETED, None)
    want = replicas.slot_request(context.replica_spec(first.plan.replica))
    with replicas.slot(context, want, print):
        ledger.slots.mark(want.name, Occupant.AWAKE)

    battles = [open_battle(context, owner) for owner in ("ada", "admin", "ada")]
    ledger.arena.vote(battles[-1], "ada", "a")
    judged = judge_requests.record(
        context, JudgingRequest(conversations=[CHAT]), ADA, needs_judge=False
    )
    [key], (a, b) = judged.conversations, judged.submissions
    for name in (a, b):
        ledger.judge_runs.save_reply(name, key, "Hello.")
    ledger.judge_runs.save_ruling(
        "j", Ruling(conversation=key, a=a, b=b, forward="a", backward="a")
    )
    ledger.judge_runs.update(judged.id, outcome=Outcome.COMPLETED, judge="j")
    ledger.rankers.update(ledger.rankers.create([], "o/m", "admin").version, outcome=Outcome.FAILED)
    return context.settings.home, {
        "submission_id": [first.id, second.id, failed.id],
        "battle_id": battles,
        "judging_id": [judged.id],
        "key_id": [ledger.api_keys.create(Developer(uid="spare")).id],
        "version": [1],
        "slug": ["maren"],
        "action": ["teardown", "deactivate", "redeploy", "resubmit"],
    }


class Site:
    def __init__(self, context, ids):
        self.context, self.ids, self.app = context, ids, create_app(context)

    def with_settings(self, **changes):
        settings = self.context.settings.model_copy(update=changes)
        return Site(replace(self.context, settings=settings), self.ids)

    def bearer(self, developer):
        return {"Authorization": f"Bearer {self.context.ledger.api_keys.create(developer).key}"}

    def client(self, developer=None, address="192.0.2.1"):
        """`address` is only what the app is told."""
        headers = self.bearer(developer) if developer else {}
        return TestClient(self.app, headers=headers, client=(address, 1), follow_redirects=False)

    def browser(self, developer=None, address="192.0.2.1"):
        """Its `form` posts with the page's token."""
        client = self.client(address=address)

        def token():
            return re.search(r'name="csrf" value="(\w+)"', client.get("/sign-in").text)[1]

        if developer:
            key = self.context.ledger.api_keys.create(developer).key
            client.post("/sign-in", data={"csrf": token(), "key": key})
        csrf = {"csrf": token()}
        client.form = lambda path, /, **fields: client.post(path, data=csrf | fields)
        return client

    def routes(self):
        """Method, template and a real path of each, whether or not the schema shows it."""
        real = {name: ids[0] for name, ids in self.ids.items()}
        for route in iter_route_contexts(self.app.routes):
            for method in sorted(route.methods or ()):
                yield method, route.path, route.path.format(**real)


@pytest.fixture
def site(furnished, tmp_path, hub_server, monkeypatch):
    """On a copy of the furnished home. It can reach the Hub's stand-in, and nothing else."""
    home, ids = furnished
    for file in home.glob("*.key"):
        shutil.copy(file, tmp_path)
    old, new = (sqlite3.connect(folder / "ledger.db") for folder in (home, tmp_path))
    with closing(old), closing(new):
        old.backup(new)

    def only_the_hub(host, port, *more, look_up=socket.getaddrinfo, **options):
        if (host, port) != hub_server.server_address:
            pytest.fail(f"The app reached for {host}:{port}.")
        return look_up(host, port, *more, **options)

    monkeypatch.setattr(socket, "getaddrinfo", only_the_hub)
    monkeypatch.setattr(dispatch, "emit_event", lambda *_, **__: None)
    monkeypatch.setattr(dispatch, "run_deployment", lambda *_, **__: SimpleNamespace(id=uuid4()))
    monkeypatch.setattr(Context, "replica", lambda *_: Replica())
    settings = Settings(home=tmp_path, hub_endpoint=hub_server.url, judge_repo="o/judge", slots=2)
    context = Context.configured(settings)
    context.ledger.api_keys.create(ADMIN)
    yield Site(context, ids)
    connect(context.ledger.url.get_secret_value())._engine.dispose()
