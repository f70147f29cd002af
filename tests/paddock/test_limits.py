"""Limits on body size, nesting, field length and request rate."""

import asyncio
import json
import sys
from types import SimpleNamespace

import pytest
from limits.storage import memory

from blocks.settings import Settings
from domain.chat.conversation import MAX_MESSAGES
from domain.submission.submission import ADMIN
from paddock.api import rate_limits
from tests.support.chats import Tab
from tests.support.in_process import ADA, CHAT

JSON = {"Content-Type": "application/json"}
CHAT_PATH = "/models/old-model_v1/chat"
KILOBYTE = b" " * 1000


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=1000.0)
    for module in (memory, rate_limits):
        monkeypatch.setattr(module, "time", SimpleNamespace(time=lambda: clock.now))
    return clock


def error_message(response):
    return response.json()["error"]["message"]


def stream(site, method, path, headers):
    """Stream a 1 MB body in 1 kB chunks. Return the status and how many chunks the app read."""
    taken = []
    sent = []

    async def receive():
        taken.append(KILOBYTE)
        return {"type": "http.request", "body": KILOBYTE, "more_body": len(taken) < 1000}

    async def send(message):
        sent.append(message)

    pairs = [(name.lower().encode(), text.encode()) for name, text in (JSON | headers).items()]
    scope = {"type": "http", "method": method, "path": path, "query_string": b"", "headers": pairs}
    asyncio.run(site.app(scope, receive, send))
    return sent[0]["status"], len(taken)


def test_a_large_body_is_rejected_by_content_length_or_while_streaming(site):
    site = site.with_settings(max_body_mb=0.01)
    key = site.bearer(ADA)
    ada = site.client(ADA)
    assert stream(site, "POST", CHAT_PATH, key | {"Content-Length": "1000000"}) == (413, 0)
    assert stream(site, "POST", CHAT_PATH, key) == (413, 11)
    assert ada.post(CHAT_PATH, content="{}".ljust(10_000), headers=JSON).status_code == 200
    assert "max_body_mb" in error_message(
        ada.post(CHAT_PATH, content="{}".ljust(10_001), headers=JSON)
    )
    page = site.browser().form("/arena/with", name="n" * 10_000)
    assert page.status_code == 413
    assert "<h1>Too large" in page.text


def test_access_errors_take_precedence_over_a_large_content_length(site):
    site = site.with_settings(max_upload_mb=0.001)
    response = site.client(ADA).post("/votes/import", content=KILOBYTE * 2)
    assert response.status_code == 403


@pytest.mark.parametrize(
    "route",
    ["POST /votes/import", "POST /rankers", "PUT /probes", "POST /judgings", "POST /comparisons"],
)
def test_a_file_may_be_larger_but_is_not_read_without_a_key(site, route):
    site = site.with_settings(max_body_mb=0.001, max_upload_mb=0.16)
    route = route.split()
    assert stream(site, *route, {}) == (401, 0)
    assert stream(site, *route, {"Authorization": "Bearer pk_wrong"}) == (401, 0)
    assert stream(site, *route, site.bearer(ADMIN)) == (413, 161)
    open_to_developers = route[1] in ("/judgings", "/comparisons")
    assert stream(site, *route, site.bearer(ADA)) == ((413, 11) if open_to_developers else (403, 0))
    assert "max_upload_mb" in error_message(
        site.client(ADMIN).request(*route, content=KILOBYTE * 161)
    )


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_json_too_deep_for_the_parser_is_rejected(site, encoding):
    ada = site.client(ADA)

    def complete(depth):
        body = {"model": "old-model_v1", "messages": [{"role": "user"}], "unknown": "DEEP"}
        text = json.dumps(body).replace('"DEEP"', "[" * depth + "]" * depth)
        return ada.post("/v1/chat/completions", content=text.encode(encoding), headers=JSON)

    assert complete(32).status_code == 200
    response = complete(100_000)
    assert response.status_code == 422
    assert "nested too deeply" in error_message(response)


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/models/submit", {"model_repo": "o/m", "formatter": "DEEP"}),
        ("/models/old-model_v1/resubmit", {"generation_params": "DEEP"}),
        (
            "/v1/chat/completions",
            {"messages": [{"role": "user", "content": [{"type": "text", "text": "DEEP"}]}]},
        ),
    ],
)
def test_json_just_within_the_parsers_limit_is_not_a_server_error(site, path, body):
    ada = site.client(ADA)
    limit = sys.getrecursionlimit()
    for depth in (100, 300, 600, *range(limit - 100, limit, 5), 5000, 20_000):
        text = json.dumps(body).replace('"DEEP"', '{"a":' * depth + "1" + "}" * depth)
        assert ada.post(path, content=text, headers=JSON).status_code == 422, depth


def test_deep_json_is_rejected_in_forms_and_files(site):
    deep = '{"a": ' * 5000 + "1" + "}" * 5000
    ada = site.browser(ADA)
    assert "nested too deeply" in ada.form("/submit", model_repo="o/m", formatter=deep).text
    assert "recursion limit" in ada.form("/arena/battles", conversation=deep, message="Hi").text
    imported = site.client(ADMIN).post("/votes/import", content=deep)
    assert "nested too deeply" in error_message(imported)


def test_a_body_that_is_not_utf8_is_rejected(site):
    body = '{"bot_name": "Zoë"}'.encode("latin-1")
    response = site.client(ADA).post(CHAT_PATH, content=body, headers=JSON)
    assert response.status_code == 400
    assert "not valid UTF-8" in error_message(response)


@pytest.mark.parametrize(
    ("path", "body", "expected"),
    [
        (CHAT_PATH, {"chat_history": [{"sender": "u", "message": ""}] * 2001}, "at most 2000"),
        (CHAT_PATH, {"bot_name": "n" * 201}, "bot_name: String should have at most 200"),
        ("/v1/chat/completions", {"messages": [{"role": "user"}] * 2001}, "at most 2000"),
        ("/feedback/old-model_v1", {"text": "t" * 10_001}, "at most 10000"),
        ("/models/submit", {"formatter": {"memory_template": "m" * 10_001}}, "at most 10000"),
        ("/models/submit", {"formatter": {"bot_template": "{message}" * 5}}, "at most 4 times"),
        ("/models/submit", {"formatter": {"memory_template": "{bot_name}" * 101}}, "at most 100"),
        ("/models/submit", {"generation_params": {"stopping_words": ["w"] * 101}}, "at most 100"),
        ("/models/submit", {"generation_params": {"stopping_words": ["w" * 201]}}, "at most 200"),
        ("/models/submit", dict.fromkeys(map(str, range(9999))), "unknown key"),
        (CHAT_PATH, {"chat_history": [1] * 1999}, "chat_history.0"),
    ],
)
def test_a_long_field_is_rejected_with_a_short_message(site, path, body, expected):
    rejected = site.client(ADA).post(path, json=body)
    assert rejected.status_code == 422
    assert expected in error_message(rejected)
    assert len(rejected.text) < 5000


def test_a_chat_at_the_limit_continues_and_drops_its_oldest_messages(site):
    ada = site.client(ADA)
    history = CHAT.model_dump()["chat_history"] * MAX_MESSAGES
    request = {"chat_history": history}
    for message in ("Next.", "x" * 300_000, None):
        battle = ada.post("/battles", json=request).json()["battle_id"]
        assert ada.post(f"/battles/{battle}/vote", json={"vote": "a"}).status_code == 200
        request = {"after": battle, "message": message}
        kept = site.context.ledger.arena.battle(battle, "ada").conversation.chat_history
        assert len(kept) == (MAX_MESSAGES if message else 1)


def test_requests_are_counted_per_valid_key_and_otherwise_per_address(site, clock):
    site = site.with_settings(requests_per_minute=3)
    ada = site.client(ADA)
    anyone = site.client()
    wrong = [anyone.get("/models/", headers={"Authorization": f"Bearer {n}"}) for n in range(4)]
    assert [each.status_code for each in wrong] == [401, 401, 401, 429]
    clock.now += 20
    assert [ada.get("/models/").status_code for _ in range(4)] == [200, 200, 200, 429]
    assert site.client(ADA).get("/models/").status_code == 200
    assert site.client(address="192.0.2.2").get("/").status_code == 200
    assert anyone.get("/health").status_code == anyone.get("/static/base.css").status_code == 200

    rejected = anyone.get("/leaderboard")
    page = anyone.get("/arena")
    assert "requests_per_minute" in error_message(rejected)
    assert "<h1>Too many requests" in page.text
    assert rejected.headers["Retry-After"] == page.headers["Retry-After"] == "40"
    clock.now += 40
    assert anyone.get("/leaderboard").status_code == 200


def test_an_ipv6_network_is_one_address(site, clock):
    site = site.with_settings(requests_per_minute=1)
    hosts = ("2001:db8::1", "2001:db8::2", "2001:db8:1::1", "::ffff:192.0.2.1", "::ffff:192.0.2.2")
    statuses = [site.client(address=host).get("/competitions").status_code for host in hosts]
    assert statuses == [200, 429, 200, 200, 200]


def test_votes_are_counted_per_voter_and_repeats_are_not_counted(site, clock):
    app = site.with_settings(votes_per_minute=2).client(ADA)
    battles = [app.post("/battles", json={"user_id": user}).json()["battle_id"] for user in "aaab"]
    votes = [app.post(f"/battles/{each}/vote", json={"vote": "a"}) for each in battles * 2]
    assert [each.status_code for each in votes] == [200, 200, 429, 200] * 2
    assert "votes_per_minute" in error_message(votes[2])
    assert votes[2].headers["Retry-After"] == "60"
    assert site.context.ledger.arena.battle(battles[2], "ada").label is None


def test_clearing_cookies_does_not_get_past_the_vote_limit_per_address(site, clock):
    site = site.with_settings(votes_per_minute=1)

    def vote(browser):
        opened = browser.form("/arena/battles", conversation="{}", message="Hi")
        return Tab(browser, opened.headers["Location"]).vote("a").status

    first = site.browser()
    assert (vote(first), vote(first)) == (200, 429)
    assert [vote(site.browser()) for _ in range(20)] == [200] * 19 + [429]
    assert vote(site.browser(address="192.0.2.2")) == vote(site.browser(ADA)) == 200


def test_default_limits_allow_200_votes_a_second_and_counters_expire(clock):
    limits = rate_limits.RateLimiter(Settings())
    for _ in range(125):
        clock.now += 1
        for user in range(200):
            limits.count_request("the app's key", "192.0.2.1")
            limits.count_vote(f"user {user}")
    storage = limits._limiter.storage
    storage.timer.join()
    clock.now += 60
    limits.count_vote("another")
    storage.timer.join()
    assert len(storage.storage) == len(storage.expirations) == 1
    assert len(storage.locks) <= 1
