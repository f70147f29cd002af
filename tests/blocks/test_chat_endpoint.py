from types import SimpleNamespace

import pytest
from pydantic import SecretStr

from blocks import chat_endpoint
from domain.chat.conversation import Conversation
from domain.errors import PaddockError
from domain.evaluation.judge_prompt import messages
from tests.support.judge_server import JudgeServer


@pytest.fixture
def server():
    with JudgeServer() as running:
        yield running


@pytest.fixture(autouse=True)
def slept(monkeypatch):
    """A clock that only sleep moves."""
    naps = []
    clock = SimpleNamespace(sleep=naps.append, monotonic=lambda: sum(naps), time=lambda: 0)
    monkeypatch.setattr(chat_endpoint, "time", clock)
    return naps


def ask(server):
    endpoint = chat_endpoint.ChatEndpoint(server.url + "/", "wise", SecretStr("sk-secret\n"), 30)
    return endpoint.ask(messages(Conversation(), "b", "a"), lambda _: None)


@pytest.mark.parametrize(
    ("headers", "seconds"),
    [({"Retry-After": 7}, 14), ({"Retry-After": "Thu, 01 Jan 1970 00:00:09 GMT"}, 18), ({}, 6)],
)
def test_a_429_is_waited_out(server, slept, headers, seconds):
    server.refusals = [(429, "slow down", headers)] * 2
    assert (ask(server), sum(slept), len(server.requests)) == ("Verdict: A", seconds, 3)
    sent = server.requests[0]
    assert (sent["path"], sent["key"]) == ("/v1/chat/completions", "Bearer sk-secret")


def test_an_outage_is_retried_and_refused_tuning_is_dropped(server):
    server.refusals = [(503, "", {}), (400, "Unsupported parameter: max_tokens", {})]
    assert ask(server) == "Verdict: A"
    assert ["max_tokens" in request for request in server.requests] == [True, True, False]
    assert server.requests[-1]["temperature"] == 0


@pytest.mark.parametrize(
    "refusal",
    [
        (400, '{"code": "content_filter"}', {}),
        (200, '{"choices": [{"message": {"content": "A"}, "finish_reason": "length"}]}', {}),
    ],
)
def test_one_question_that_is_refused_or_cut_off_gets_no_answer(server, refusal):
    server.refusals = [refusal]
    assert ask(server) == ""


@pytest.mark.parametrize(
    ("refusal", "requests", "message"),
    [
        ((401, "Wrong key sk-secret", {}), 1, r"401: Wrong key \*\*\* Check the settings"),
        ((429, "insufficient_quota", {}), 1, "insufficient_quota"),
        ((429, "tomorrow", {"Retry-After": 86400}), 1, "goes on from here"),
        ((500, "broken", {}), 7, "500: broken"),
        ((200, "<html>", {}), 1, "no chat completion"),
    ],
)
def test_a_lasting_failure_is_named_without_the_key(server, refusal, requests, message):
    server.refusals = [refusal] * 9
    with pytest.raises(PaddockError, match=message):
        ask(server)
    assert len(server.requests) == requests
