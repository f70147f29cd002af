"""Runs the app in the test process on a real ledger. Only Prefect and the replica are faked."""

import re
import shutil
import socket
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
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
from domain.evaluation.exchange import StoredReply
from domain.evaluation.judging import JudgingRequest, Ruling
from domain.review.review import ReviewRequest
from domain.submission.lifecycle import Status
from domain.submission.submission import ADMIN, Developer, Outcome
from paddock.api.app import create_app
from services.context import Context
from services.evaluation import judge_requests, reviews
from services.runs import dispatch
from services.runs.slots import hold_slot
from services.serving import replicas
from tests.support.homes import home_with_a_submission
from tests.support.ledger import complete_run, move, submit

ADA = Developer(uid="ada")
CHAT = Conversation().followed_by("user", "Hello!")


class FakeReplica:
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

    async def stream(self, request, on_text):
        return await self.predict(request)


def open_battle(context, owner="ada", voter="v"):
    battle = Battle(
        id=uuid4().hex,
        timestamp=now(),
        developer_uid=owner,
        voter=voter,
        a="old-model_v1",
        b="old-model_v2",
        conversation_id="c",
        conversation=CHAT,
        reply_a="A",
        reply_b="B",
    )
    context.ledger.arena.open(battle)
    return battle.id


@pytest.fixture(scope="session")
def seeded_home(tmp_path_factory, tiny):
    """A home with Ada's submissions, battles and a judging, and valid values per path parameter.

    Every run has ended, so that log streams end too.
    """
    context, first = home_with_a_submission(tmp_path_factory.mktemp("seeded_home"), tiny)
    ledger = context.ledger
    second = submit(ledger, ADA, model_repo="old/model")
    failed = submit(ledger, ADA, model_repo="old/model")
    ledger.submissions.update(second.id, plan=first.plan)
    move(ledger, second, Status.DEPLOYED)
    move(ledger, failed, Status.FAILED)
    for name, run in ledger.runs.open_runs():
        complete_run(ledger, name, run.flow)
    slot_request = replicas.slot_request(context.replica_spec(first.plan.replica))
    with hold_slot(context, slot_request, print):
        ledger.slots.mark(slot_request.name, Occupant.AWAKE)

    battles = [open_battle(context, owner) for owner in ("ada", "admin", "ada")]
    ledger.arena.vote(battles[-1], "ada", "a")
    judged = judge_requests.record(context, JudgingRequest(conversations=[CHAT]), ADA)
    [key] = judged.conversations
    a, b = judged.submissions
    for name, text in ((a, "Hello."), (b, "Hi.")):
        ledger.judge_runs.save_replies(name, {key: StoredReply(text=text)})
    ledger.judge_runs.save_ruling(
        "j", Ruling(conversation=key, a=a, b=b, forward="tie", backward="tie")
    )
    ledger.judge_runs.update(judged.id, outcome=Outcome.COMPLETED, judge="j")
    review = reviews.open_review(context, ledger.judge_runs.get(judged.id), ReviewRequest())
    training = ledger.rankers.create([], "o/m", "admin")
    ledger.rankers.update(training.version, outcome=Outcome.FAILED)
    return context.settings.home, {
        "submission_id": [first.id, second.id, failed.id],
        "battle_id": battles,
        "chat_id": ["0" * 32],
        "import_id": ["0" * 12],
        "judging_id": [judged.id],
        "review_id": [review.id],
        "token": [review.link.rpartition("/")[2]],
        "number": [1],
        "key_id": [ledger.api_keys.create(Developer(uid="spare")).id],
        "version": [1],
        "alias": ["production"],
        "file_name": ["config.json"],
        "slug": ["maren"],
        "action": ["teardown", "deactivate", "redeploy", "resubmit"],
    }


class Site:
    """The app, and factories for clients of it. `cleanup` closes the clients."""

    def __init__(self, context, ids, cleanup):
        self.context = context
        self.ids = ids
        self.app = create_app(context)
        self._cleanup = cleanup

    def with_settings(self, **changes):
        settings = self.context.settings.model_copy(update=changes)
        return Site(replace(self.context, settings=settings), self.ids, self._cleanup)

    def bearer(self, developer):
        return {"Authorization": f"Bearer {self.context.ledger.api_keys.create(developer).key}"}

    def client(self, developer=None, address="192.0.2.1"):
        """An API client. `address` is the client IP that the app sees; no socket is opened."""
        headers = self.bearer(developer) if developer else {}
        client = TestClient(self.app, headers=headers, client=(address, 1), follow_redirects=False)
        # An entered client reuses one event loop, which is faster than starting one per request.
        return self._cleanup.enter_context(client)

    def browser(self, developer=None, address="192.0.2.1"):
        """A client with a console cookie. Its `form` method posts with the CSRF token."""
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
        """Yield each route's method, path template and a valid path, including hidden routes."""
        real = {name: ids[0] for name, ids in self.ids.items()}
        for route in iter_route_contexts(self.app.routes):
            for method in sorted(route.methods or ()):
                yield method, route.path, route.path.format(**real)


@pytest.fixture
def site(seeded_home, tmp_path, hub_server, monkeypatch):
    """The app on a copy of the seeded home. It may connect only to the fake Hub."""
    home, ids = seeded_home
    for file in home.glob("*.key"):
        shutil.copy(file, tmp_path)
    shutil.copytree(home / "artifacts", tmp_path / "artifacts")
    source = sqlite3.connect(home / "ledger.db")
    copy = sqlite3.connect(tmp_path / "ledger.db")
    with closing(source), closing(copy):
        source.backup(copy)

    def only_the_hub(host, port, *more, look_up=socket.getaddrinfo, **options):
        if (host, port) != hub_server.server_address:
            pytest.fail(f"The app tried to connect to {host}:{port}.")
        return look_up(host, port, *more, **options)

    monkeypatch.setattr(socket, "getaddrinfo", only_the_hub)
    monkeypatch.setattr(dispatch, "emit_event", lambda *_, **__: None)
    monkeypatch.setattr(dispatch, "run_deployment", lambda *_, **__: SimpleNamespace(id=uuid4()))
    monkeypatch.setattr(Context, "replica", lambda *_: FakeReplica())
    settings = Settings(home=tmp_path, hub_endpoint=hub_server.url, judge_repo="o/judge", slots=2)
    context = Context.configured(settings)
    context.ledger.api_keys.create(ADMIN)
    # Background calls must end while Prefect is still faked.
    with ThreadPoolExecutor(4) as background, ExitStack() as cleanup:
        monkeypatch.setattr(dispatch, "_background", background)
        yield Site(context, ids, cleanup)
    connect(context.ledger.url.get_secret_value())._engine.dispose()
