"""Streams, from a real engine through the replica's server and the API to OpenAI's client."""

import json
import queue
import threading
from concurrent.futures import Future
from contextlib import closing, contextmanager
from dataclasses import replace
from http.client import HTTPConnection

import openai
import pytest

from blocks.replica_client import ReplicaClient
from domain.chat.conversation import ReplicaRequest
from domain.errors import Overloaded, Unavailable
from gpu.engine.builtin import Engine
from gpu.replica import Replica
from gpu.server import create_app
from services.context import Context
from services.serving import traffic
from tests.support.checkpoints import tokenizer
from tests.support.loopback import serving
from tests.support.platform import until

# OpenAI has deprecated its own text completions.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")

MESSAGES = [{"role": "user", "content": "Any ships tonight?"}]
[THE] = tokenizer().encode(" the", add_special_tokens=False)
LIVE = {"extra_body": {"best_of": 1}, "logit_bias": {THE: 100}, "max_tokens": 5}


@pytest.fixture
def client(local):
    key = local.http.headers["Authorization"].removeprefix("Bearer ")
    with openai.OpenAI(base_url=f"{local.url}/v1", api_key=key, max_retries=0) as client:
        yield client


@pytest.fixture
def stream(client, model):
    return lambda model=model, **options: client.chat.completions.create(
        model=model, messages=MESSAGES, stream=True, **options
    )


def pieces(chunks):
    return (text for chunk in chunks if (text := chunk.choices[0].delta.content))


class PausingEngine(Engine):
    """Its thread waits after each piece of text until `resume` is set."""

    def __init__(self, folder):
        super().__init__(folder)
        self.resume = threading.Event()
        self.results = queue.Queue()

    def submit(self, request):
        def pause_after(text):
            request.on_text(text)
            self.resume.wait(60)

        result = super().submit(replace(request, on_text=request.on_text and pause_after))
        self.results.put(result)
        return result


@contextmanager
def replicas_replaced_by(app, monkeypatch):
    """Send the API's requests to a replica in this process, where a test can reach its engine."""
    with serving(app) as (host, port):
        client = ReplicaClient(f"http://{host}:{port}", "m", timeout=60)
        monkeypatch.setattr(Context, "replica", lambda *_: client)
        yield client


@pytest.fixture
def engine(model, tiny, monkeypatch):
    with (
        closing(PausingEngine(tiny)) as engine,
        replicas_replaced_by(create_app("m", Replica(engine)), monkeypatch) as engine.client,
    ):
        yield engine
        engine.resume.set()


def assert_nothing_is_held(local, engine):
    until(lambda: not any(traffic._requests.values()), seconds=60)
    until(lambda: engine.client.health().in_flight == 0, seconds=60)
    leases = local.ledger.shared_leases._newest.values()
    until(lambda: not any(lease._requests for lease in leases), seconds=60)


@pytest.mark.parametrize("one_candidate", [{}, {"extra_body": {}, "temperature": 0}])
def test_text_arrives_while_the_engine_is_still_generating(engine, stream, one_candidate):
    text = pieces(stream(**LIVE | one_candidate))
    assert next(text) == "the"
    assert not engine.results.get().done()
    engine.resume.set()
    assert "".join(text) == " the" * 4


def test_a_text_completion_streams_live_too(engine, client, model):
    chunks = client.completions.create(model=model, prompt="And", stream=True, **LIVE)
    text = (piece for chunk in chunks if (piece := chunk.choices[0].text))
    assert next(text) == " the"
    assert not engine.results.get().done()
    engine.resume.set()
    assert "".join(text) == " the" * 4


def test_a_disconnect_during_the_reply_cancels_it(local, engine, stream):
    with stream(**LIVE) as chunks:
        next(pieces(chunks))
        result = engine.results.get()
        assert any(traffic._requests.values())
    until(result.cancelled, seconds=60)
    assert_nothing_is_held(local, engine)


def test_a_disconnect_before_the_first_token_cancels_the_reply(local, engine, model, monkeypatch):
    never_done = Future()
    submitted = threading.Event()
    monkeypatch.setattr(engine, "submit", lambda _: submitted.set() or never_done)
    body = json.dumps({"model": model, "messages": MESSAGES, "stream": True})
    headers = {**local.http.headers, "Content-Type": "application/json"}
    with closing(HTTPConnection(local.url.removeprefix("http://"))) as caller:
        caller.request("POST", "/v1/chat/completions", body, headers)
        assert submitted.wait(60)
        assert not never_done.cancelled()
    until(never_done.cancelled, seconds=60)
    assert_nothing_is_held(local, engine)


def test_an_error_before_the_first_token_keeps_its_status(local, engine, stream, monkeypatch):
    def refuse(_):
        raise Overloaded("The queue is full.")

    monkeypatch.setattr(engine, "submit", refuse)
    with pytest.raises(openai.RateLimitError, match="The queue is full") as raised:
        stream(**LIVE)
    assert raised.value.response.headers["Retry-After"]
    assert 'route="/v1/chat/completions",status="429"} 1' in local.http.get("/metrics").text


def test_a_later_error_is_an_event_and_the_reply_is_not_started_again(
    local, engine, stream, monkeypatch
):
    def begin(request):
        request.on_text("One\N{LINE SEPARATOR}piece")
        results.append(Future())
        return results[-1]

    results = []
    monkeypatch.setattr(engine, "submit", begin)
    text = pieces(stream(**LIVE))
    assert next(text) == "One\N{LINE SEPARATOR}piece"
    results[0].set_exception(Unavailable("The engine stopped."))  # Before any text, it is retried.
    with pytest.raises(openai.APIError, match="The engine stopped"):
        next(text)
    assert len(results) == 1
    assert_nothing_is_held(local, engine)


def test_an_older_replica_answers_in_one_piece_or_says_what_it_lacks(
    tiny, model, stream, monkeypatch
):
    with closing(Engine(tiny)) as engine:
        app = create_app("m", Replica(engine))
        app.router.routes = [each for each in app.routes if not each.path.endswith(":stream")]
        with replicas_replaced_by(app, monkeypatch):
            assert "".join(pieces(stream(**LIVE))) == "the the the the the"

            def with_a_new_field(request, dump=ReplicaRequest.model_dump, **options):
                return dump(request, **options) | {"newer": 1}

            monkeypatch.setattr(ReplicaRequest, "model_dump", with_a_new_field)
            with pytest.raises(openai.InternalServerError, match=r"older version.*'newer'"):
                stream(**LIVE)


@pytest.mark.parametrize("best_of", [1, 3])
def test_streamed_choices_equal_the_whole_ones(client, model, best_of):
    options = {"model": model, "messages": MESSAGES, "n": 3, "seed": 5, "max_tokens": 40}
    options["extra_body"] = {"best_of": best_of}
    whole = client.chat.completions.create(**options)
    with client.chat.completions.stream(**options, stream_options={"include_usage": True}) as live:
        streamed = live.until_done().current_completion_snapshot

    def summary(completion):
        return [(each.message.content, each.finish_reason) for each in completion.choices]

    assert (summary(streamed), streamed.usage) == (summary(whole), whole.usage)
    assert len(set(summary(whole))) == 3


def test_a_stream_wakes_a_sleeping_replica(local, model, stream):
    [name] = local.context.runtime.names()
    local.context.runtime.stop(name)
    assert "".join(pieces(stream(**LIVE))) == "the the the the the"


@pytest.fixture(scope="module")
def blends(local, model):
    members = [model, local.http.post(f"/models/{model}/resubmit").json()["submission_id"]]
    local.settled(members[1])
    names = {
        kind: local.http.post(f"/models/{kind}", json={"submissions": members} | fields).json()
        for kind, fields in [("submit_blend", {}), ("submit_reward_blend", {"num_samples": 2})]
    }
    return [local.settled(each["submission_id"])["submission_id"] for each in names.values()]


def test_a_blend_streams_live_unless_it_ranks_its_members(blends, engine, stream, client):
    drawn, ranked = blends
    text = pieces(stream(drawn, **LIVE))
    assert next(text) == "the"
    assert not engine.results.get().done()
    engine.resume.set()
    assert "".join(text) == " the" * 4

    assert "".join(pieces(stream(ranked, **LIVE))) == "the the the the the"
    for blend in blends:
        [choice] = client.completions.create(model=blend, prompt="And", **LIVE).choices
        assert choice.text == " the" * 5
