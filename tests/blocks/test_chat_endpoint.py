import asyncio
from types import SimpleNamespace

import pytest
from pydantic import SecretStr

from blocks.chat_endpoint import ChatEndpoint
from domain.chat.conversation import Conversation
from domain.errors import Cancelled, PaddockError
from domain.evaluation.judge_prompt import messages
from tests.support.endpoint_server import EndpointServer
from tests.support.judge_server import JudgeServer

KEY = SecretStr("sk-secret\n")
QUESTION = messages(Conversation(), "b", "a")
JSON = {"Content-Type": "application/json"}


@pytest.fixture
def server():
    with JudgeServer() as running:
        yield running


@pytest.fixture(autouse=True)
def sleeps(monkeypatch):
    """Replace the clock with one that only sleeping advances."""
    sleeps = []

    async def sleep(seconds):
        sleeps.append(seconds)

    clock = SimpleNamespace(monotonic=lambda: sum(sleeps), time=lambda: 0)
    for module in ("blocks.chat_endpoint", "blocks.openai_client"):
        monkeypatch.setattr(f"{module}.time", clock)
    monkeypatch.setattr(
        "blocks.chat_endpoint.asyncio", SimpleNamespace(sleep=sleep, run=asyncio.run)
    )
    return sleeps


def ask(url, key=KEY, waiting=lambda _: None):
    return ChatEndpoint(url, "wise", key, 30).ask(QUESTION, waiting)


@pytest.mark.parametrize(
    ("status", "headers", "seconds"),
    [
        (429, {"Retry-After": 7}, 14),
        (429, {"Retry-After": "Thu, 01 Jan 1970 00:00:09 GMT"}, 18),
        (429, {}, 6),
        (429, {"Retry-After": 400}, 800),
        (503, {"Retry-After": 400}, 800),
    ],
)
def test_a_rate_limit_is_waited_out_and_reported(server, sleeps, status, headers, seconds):
    server.refusals = [(status, "slow down", headers)] * 2
    reports = []
    assert ask(server.url + "/", waiting=reports.append) == "Verdict: A"
    assert (sum(sleeps), len(reports), len(server.requests)) == (seconds, seconds, 3)
    sent = server.requests[0]
    assert (sent["path"], sent["key"]) == ("/v1/chat/completions", "Bearer sk-secret")


def test_a_rate_limit_also_pauses_other_questions(server, sleeps):
    def cancel(report):
        raise Cancelled(report)

    server.refusals = [(429, "", {"Retry-After": 7})]
    endpoint = ChatEndpoint(server.url, "wise", KEY, 30)
    with pytest.raises(Cancelled, match="retrying in 7 s"):
        endpoint.ask(QUESTION, cancel)
    assert endpoint.ask(QUESTION, lambda _: None) == "Verdict: A"
    assert sum(sleeps) == 7


def test_an_outage_is_retried_and_a_rejected_parameter_is_dropped(server):
    server.refusals = [(503, "", {}), (400, "Unsupported parameter: max_tokens", {})]
    assert ask(server.url) == "Verdict: A"
    assert ["max_tokens" in request for request in server.requests] == [True, True, False]
    assert server.requests[-1]["temperature"] == 0


@pytest.mark.parametrize(
    "refusal",
    [
        (400, '{"code": "content_filter"}', {}),
        (200, '{"choices": [{"message": {"content": "A"}, "finish_reason": "length"}]}', {}),
    ],
)
def test_a_refused_or_cut_off_question_gets_an_empty_answer(server, refusal):
    server.refusals = [refusal]
    assert ask(server.url) == ""


@pytest.mark.parametrize(
    ("refusal", "requests", "message"),
    [
        ((401, "Wrong key sk-secret", {}), 1, r"401: Wrong key \*\*\* Check the settings"),
        ((429, "insufficient_quota", {}), 1, "insufficient_quota"),
        ((429, "tomorrow", {"Retry-After": 86400}), 1, "resumes where it stopped"),
        ((429, "later", {"Retry-After": 400}), 3, "resumes where it stopped"),
        ((500, "broken", {}), 7, "500: broken"),
        ((307, "moved", {"Location": "/elsewhere"}), 1, "307: moved"),
        ((200, "<html>", {}), 1, "not a chat completion"),
        ((200, "<html>", JSON), 1, "not a chat completion"),
        ((200, '{"choices": []}', JSON), 1, "not a chat completion"),
        ((200, "[]", JSON), 1, "not a chat completion"),
    ],
)
def test_a_permanent_failure_is_reported_without_the_key(server, refusal, requests, message):
    server.refusals = [refusal] * 9
    with pytest.raises(PaddockError, match=message):
        ask(server.url)
    assert len(server.requests) == requests


def test_a_judge_that_is_down_is_reported():
    with JudgeServer() as stopped:
        pass
    with pytest.raises(PaddockError, match=r"cannot be reached: .*refused"):
        ask(stopped.url)


@pytest.mark.parametrize(("key", "sent_key"), [(KEY, "Bearer sk-secret"), (None, None)])
def test_openai_variables_are_ignored(server, monkeypatch, key, sent_key):
    for name in ("API_KEY", "ADMIN_KEY", "ORG_ID", "PROJECT_ID"):
        monkeypatch.setenv(f"OPENAI_{name}", "ambient")
    monkeypatch.setenv("OPENAI_BASE_URL", f"{server.url}/ambient")
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", "X-Team: ambient\nAuthorization: ambient")
    assert ask(server.url, key) == "Verdict: A"
    [sent] = server.requests
    assert sent["key"] == sent_key
    assert "ambient" not in str(sent)


@pytest.mark.parametrize("path", ["", "/v1"])
def test_the_urls_query_and_login_are_sent_but_not_stored(server, path):
    host = f"127.0.0.1:{server.server_port}"
    url = f"http://ann:pw@{host}{path}/chat/completions?api-version=1"
    endpoint = ChatEndpoint(url, "wise", None, 30)
    endpoint.ask(QUESTION, print)
    assert endpoint.name == f"wise at {host}{path}"
    [sent] = server.requests
    assert sent["path"] == f"{path}/chat/completions?api-version=1"
    assert sent["key"] == "Basic YW5uOnB3"


def test_a_rate_limit_of_a_day_is_not_remembered(server):
    server.refusals = [(429, "", {"Retry-After": 86400})]
    endpoint = ChatEndpoint(server.url, "wise", KEY, 30)
    with pytest.raises(PaddockError, match="429"):
        endpoint.ask(QUESTION, print)
    assert endpoint.ask(QUESTION, print) == "Verdict: A"


def test_a_key_or_a_query_that_is_an_ordinary_word_stays_in_replies():
    with EndpointServer() as server:
        server.text = "Is anything in production, s3cr3t-value?"
        url = f"{server.url}?env=production&token=s3cr3t-value"
        assert ask(url, SecretStr("anything")) == "Is anything in production, ***?"
        server.fail(401, "Wrong key anything")
        with pytest.raises(PaddockError, match=r"Wrong key \*\*\*"):
            ask(url, SecretStr("anything"))


def test_a_stream_without_any_reply_is_a_failure(server):
    stream = 'error: {"message": "out of memory"}\n\ndata: [DONE]\n\n'
    server.refusals = [(200, stream, {"Content-Type": "text/event-stream"})]
    assert ask(server.url) == "Verdict: A"
    assert len(server.requests) == 2


def test_an_escaped_path_is_sent_as_it_was_given(server):
    ask(f"http://127.0.0.1:{server.server_port}/team%2Fmodel/v1")
    assert server.requests[0]["path"] == "/team%2Fmodel/v1/chat/completions"
