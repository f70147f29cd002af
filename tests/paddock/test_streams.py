"""Server-sent events, and the client's streaming and retries."""

import json

import httpx2
import pytest

from blocks.settings import Settings
from domain.chat.conversation import ChatRequest
from domain.errors import NotFound, Unavailable
from paddock.client import Client
from tests.support.in_process import ADA

MODEL = "old-model_v1"


def client_using(http, tmp_path, **settings):
    client = Client(Settings(home=tmp_path, url="http://testserver", key="pk_test", **settings))
    client._http = http
    return client


def test_the_log_stream_resumes_after_the_last_event_id(site):
    logs = site.context.ledger.logs
    for entry in ("first", "second\nline", "third"):
        logs.write([MODEL], "INFO", entry)
    *_, first, second, third = logs.lines(MODEL)
    headers = {"Last-Event-ID": str(first.number)}
    response = site.client(ADA).get(f"/models/{MODEL}/logs", headers=headers)
    events = [(int(event.id), event.json()["entry"]) for event in httpx2.EventSource(response)]
    assert events == [(second.number, second.entry), (third.number, third.entry)]


def test_a_streamed_completion_ends_with_done(site):
    body = {"model": MODEL, "messages": [{"role": "user", "content": "Hi"}], "stream": True}
    response = site.client(ADA).post("/v1/chat/completions", json=body)
    *chunks, _ = httpx2.EventSource(response)
    deltas = [json.loads(chunk.data)["choices"][0]["delta"] for chunk in chunks]
    assert "".join(delta.get("content", "") for delta in deltas) == "Hello."
    assert response.text.endswith("\n\ndata: [DONE]\n\n")


def test_the_client_follows_a_log_and_reports_errors(site, tmp_path):
    site.context.ledger.logs.write([MODEL], "INFO", "one\u2028line")
    client = client_using(site.client(ADA), tmp_path)
    assert list(client.follow_log(MODEL)) == list(site.context.ledger.logs.lines(MODEL))
    with pytest.raises(NotFound, match="nobody_v1"):
        list(client.follow_log("nobody_v1"))


def test_the_client_retries_transient_errors_until_its_timeout(tmp_path, monkeypatch):
    statuses = iter([503, 429, 404, 503])

    def respond(_):
        error = {"message": "Waking. Try again in a moment."}
        return httpx2.Response(next(statuses), json={"error": error})

    monkeypatch.setattr("time.sleep", lambda _: None)
    http = httpx2.Client(base_url="http://testserver", transport=httpx2.MockTransport(respond))
    client = client_using(http, tmp_path, request_timeout=1e-9)
    reasons = []
    with pytest.raises(NotFound):
        client.chat(MODEL, ChatRequest(), reasons.append)
    assert reasons == ["Waking.", "Waking."]
    with pytest.raises(Unavailable):
        client.poll("/rankers")
