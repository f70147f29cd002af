"""Endpoints as submissions, against a fake server that can fail."""

import html
import json
import re
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from domain.errors import Conflict
from services.runs.slots import MACHINE_LOCK
from tests.support.endpoint_server import EndpointServer
from tests.support.platform import HELLO, until

KEY = "sk-live/0123456789abcdef"


@pytest.fixture
def server():
    with EndpointServer() as running:
        yield running


@pytest.fixture
def add(local):
    """Submit an endpoint, wait for its flows, and tear it down after the test."""
    names = []

    def add(url, **spec):
        body = {"url": url, "model": "prod", "api_key": KEY, "evaluations": [], **spec}
        response = local.http.post("/models/submit_endpoint", json=body)
        names.append(response.raise_for_status().json()["submission_id"])
        local.settled(names[-1])
        return names[-1]

    yield add
    local.tear_down(*names)


def vote_on_a_battle(local):
    """Return who took part."""
    battle = local.http.post("/battles", json=HELLO).raise_for_status().json()
    decided = local.http.post(f"/battles/{battle['battle_id']}/vote", json={"vote": "a"}).json()
    return {decided["submission_a"], decided["submission_b"]}


def error_of(response):
    return response.json()["error"]["message"]


def test_an_endpoint_is_checked_and_scored_without_a_slot_or_a_profile(local, server, tmp_path):
    spec = tmp_path / "spec.yaml"
    spec.write_text("generation_params: {temperature: 0.7}\nprice: {input: 0.5, output: 2}")
    command = ("submit-endpoint", server.url, "--model", "org/Prod:7b", "--spec", spec, "--json")
    done = local.cli(*command, PADDOCK_ENDPOINT_KEY=KEY)
    assert done.returncode == 0, done.stderr
    name = json.loads(done.stdout)["submission_id"]

    record = local.settled(name)
    assert (name, record["submission_type"]) == ("org-prod-7b_v1", "endpoint")
    assert record["price"] == {"input": 0.5, "output": 2}
    assert record["family_friendly"]["samples"] == 8
    assert record["ineligible_reason"] is None
    assert {run["flow"] for run in record["runs"]} == {"deploy", "score"}
    assert not {"inspect", "quantize"} & {stage["name"] for stage in record["stages"]}
    assert local.http.get("/slots").json()["holders"] == []

    reply = local.chat(name, memory="A bard.", seed=2**40 + 3).json()
    assert (reply["model_output"], reply["input_tokens"]) == (server.text, 11)
    assert [(each["tokens"], each["finish"]) for each in reply["candidates"]] == [(5, "stop")]
    assert server.requests[-1]["key"] == f"Bearer {KEY}"
    assert server.requests[-1]["body"] == {
        "model": "org/Prod:7b",
        "messages": [
            {"role": "system", "content": "A bard."},
            {"role": "user", "content": "Hello there!"},
        ],
        "temperature": 0.7,
        "max_tokens": 64,
        "seed": 3,
    }
    local.tear_down(name)


@pytest.mark.parametrize(
    ("refusal", "message"),
    [
        ({"status": 401, "text": f"Bad key {KEY}"}, "401: Bad key *** Check the URL"),
        ({"status": 404, "text": '{"error": {"message": "No model"}}'}, "404: No model. Check"),
        ({"status": 307, "Location": "/elsewhere"}, "Redirects are not followed"),
        ({"status": 200, "text": "<html>"}, "not a chat completion"),
        ({"status": 429, "text": "insufficient_quota"}, "insufficient_quota"),
    ],
)
def test_a_wrong_address_fails_the_deploy_at_the_first_request(
    local, server, add, refusal, message
):
    server.fail(**refusal)
    name = add(server.url)
    assert local.info(name)["status"] == "failed"
    assert message in local.log(name)
    assert len(server.requests) == 1


def test_replies_that_paddocks_length_cuts_off_get_a_warning(local, server, add):
    server.finish = "length"
    assert "5 of 5 replies were cut off" in local.log(add(server.url))


def test_a_grid_can_be_resubmitted_and_its_points_are_told_apart(local, server, add, tmp_path):
    name = add(server.url, model="grid", model_name="Prod")
    spec = tmp_path / "spec.yaml"
    spec.write_text("concurrency: 1\ngeneration_params: {temperature: [0.25, 0.75]}")
    records = local.json("resubmit", name, "--spec", spec)
    assert {request["body"].get("temperature") for request in server.requests} == {None, 0.25, 0.75}
    assert "temperature 0.75" in local.cli("list").stdout
    local.tear_down(*(record["submission_id"] for record in records))


def test_a_flow_waits_out_rate_limits_and_short_outages(local, server, add):
    answers = iter([(429, "slow down", {"Retry-After": 0}), (503, "loading", {})])
    server.fault = lambda _: next(answers, None)
    name = add(server.url)
    assert local.info(name)["status"] == "deployed"
    assert "has to wait" in local.log(name)


def test_rejected_requests_are_counted_apart_from_replies(local, server, add):
    too_long = (400, "exceeds the context size", {})
    server.fault = lambda request: too_long if request["body"].get("seed") == 2 else None
    score = local.info(add(server.url, evaluations=["score"]))["family_friendly"]
    assert (score["failed"], score["empty"], score["overall"]["replies"]) == (1, 0, 7)


@pytest.mark.parametrize(("status", "message"), [(503, "503"), (500, "5 requests in a row")])
def test_an_outage_fails_the_score_run_and_not_the_model(local, server, add, status, message):
    local.at("before score: generate", lambda: server.fail(status))
    name = add(server.url, evaluations=["score"])
    record = local.info(name)
    assert (record["status"], record["family_friendly"]) == ("deployed", None)
    assert message in record["missing"]["family_friendly_score"]

    server.reset()
    local.json("evaluate", name)
    score = local.info(name)["family_friendly"]
    assert (score["failed"], score["overall"]["replies"]) == (0, 8)


def test_a_chat_gets_an_error_instead_of_a_long_wait(local, server, add):
    name = add(server.url, timeout=2)
    server.hang()
    assert local.chat(name).status_code == 504
    server.fail(429, Retry_After=600)
    sent = len(server.requests)
    for _ in range(2):
        response = local.chat(name)
        assert response.status_code == 429
        assert int(response.headers["Retry-After"]) > 500
    assert len(server.requests) == sent + 1


def test_a_server_that_rejects_fields_or_roles_gets_what_it_takes(local, server, add):
    def strict(request):
        body = request["body"]
        if "max_tokens" in body:
            return 400, "Use 'max_completion_tokens' instead.", {}
        if "seed" in body:
            return 422, 'Unknown name "seed"', {}
        if any(message["role"] == "system" for message in body["messages"]):
            return 500, "Jinja Exception: System role not supported", {}
        return None

    server.fault = strict
    name = add(server.url, evaluations=["score"])
    assert "rejects the field seed" in local.log(name)
    assert local.chat(name, memory="A bard.").status_code == 200
    assert server.requests[-1]["body"] == {
        "model": "prod",
        "messages": [{"role": "user", "content": "A bard.\n\nHello there!"}],
        "max_completion_tokens": 64,
    }


def test_a_sampler_that_the_server_rejects_is_never_dropped(local, server, add):
    server.fail(400, "Unrecognized request argument supplied: top_k")
    name = add(server.url, generation_params={"top_k": 20})
    assert "top_k" in local.info(name)["failure"]["cause"]
    assert all(request["body"]["top_k"] == 20 for request in server.requests)


def test_only_admins_submit_endpoints_and_see_their_urls(local, server, add):
    name = add(server.url, extra_body={"route": "internal-7"})
    namesake = local.developer("admin")
    body = {"url": server.url, "model": "prod"}
    assert namesake.post("/models/submit_endpoint", json=body).status_code == 403
    assert namesake.post(f"/models/{name}/resubmit", json={}).status_code == 403
    blend = local.http.post("/models/submit_blend", json=[name, add(server.url)])
    assert "is an endpoint" in error_of(blend)

    assert local.info(name)["endpoint"]["url"] == server.url
    developer = local.developer("eve")
    for path in ("/leaderboard", "/latest_leaderboard", "/", f"/s/{name}"):
        text = developer.get(path).raise_for_status().text
        assert name in text
        assert f":{server.server_port}" not in text
        assert "internal-7" not in text


def test_the_key_outlives_a_deactivation_but_not_a_teardown(local, server, add):
    name = add(server.url)
    local.json("deactivate", name)
    server.reset()
    local.json("redeploy", name)
    assert {request["key"] for request in server.requests} == {f"Bearer {KEY}"}

    local.tear_down(name)
    with pytest.raises(Conflict, match="have been deleted"):
        local.ledger.submissions.address(local.ledger.submissions.get(name))
    assert "Give api_key" in error_of(local.http.post(f"/models/{name}/resubmit"))


def test_a_resubmit_keeps_the_key_only_for_the_same_url(local, server, add):
    name = add(f"{server.url}?api-version=1", generation_params={"temperature": 0.7, "top_p": 0.9})

    def resubmit(**overrides):
        response = local.http.post(f"/models/{name}/resubmit", json=overrides)
        if response.is_success:
            local.settled(response.json()["submission_id"])
            local.tear_down(response.json()["submission_id"])
        return response

    resubmit(model="next", generation_params={"temperature": None}).raise_for_status()
    sent = server.requests[-1]
    assert (sent["key"], sent["path"]) == (f"Bearer {KEY}", "/v1/chat/completions?api-version=1")
    assert sent["body"].keys() == {"model", "messages", "top_p", "max_tokens"}
    with EndpointServer() as other:
        assert "not sent to another URL" in error_of(resubmit(url=other.url))
        resubmit(url=other.url, api_key=None).raise_for_status()
        assert {request["key"] for request in other.requests} == {None}


def test_a_new_key_does_not_uncover_the_old_one_in_the_url(local, server, add):
    name = add(f"{server.url}/{KEY}")
    response = local.http.post(f"/models/{name}/resubmit", json={"api_key": "another-key"})
    assert "Give the whole URL" in error_of(response)


@pytest.mark.parametrize(
    ("url", "api_key"),
    [
        ("http://{host}/v1", "{secret}"),
        ("http://{host}/{secret}/v1", "{secret}"),
        ("http://{host}/v1?key={secret}", None),
        ("http://ann:{secret}@{host}/v1", None),
    ],
)
def test_a_secret_is_stored_nowhere_in_clear_even_if_it_is_echoed(local, server, add, url, api_key):
    parts = {"host": f"127.0.0.1:{server.server_port}", "secret": "0123456789abcdef"}

    def echo(request):
        echoed = f"{request['key']} {request['path']}"
        server.text = f"You sent {echoed}"
        return (400, echoed, {}) if request["body"].get("seed") == 1 else None

    server.fault = echo
    spec = {"api_key": api_key and api_key.format(**parts), "evaluations": ["score"]}
    name = add(url.format(**parts), **spec)
    responses = [local.chat(name), local.chat(name, seed=1), local.http.get(f"/models/{name}")]
    assert [each.status_code for each in responses] == [200, 422, 200]
    files = [path.read_bytes() for path in local.home.rglob("*") if path.is_file()]
    for content in (*(each.content for each in responses), *files):
        assert b"0123456789abcdef" not in content
        assert b"YW5uOjAxMjM0NTY3ODlhYmNkZWY" not in content  # the login, as it is sent


def test_v1_streams_the_reply_without_a_thought_or_the_key(local, server, add):
    name = add(server.url)
    server.text = f"<think>Hm.</think>\n\nMy key is {KEY}, friend."
    body = {"model": name, "messages": [{"role": "user", "content": "Hi"}], "stream": True}
    response = local.http.post("/v1/chat/completions", json=body | {"top_p": 0.5, "best_of": 4})
    chunks = [json.loads(line[6:]) for line in response.text.splitlines() if "{" in line]
    pieces = [chunk["choices"][0]["delta"].get("content", "") for chunk in chunks]
    assert "".join(pieces) == "My key is ***, friend."
    assert pieces[1:3] == ["M", "y"]  # as they came, not word by word at the end
    assert "best_of was ignored" in chunks[-1]["warnings"][0]
    assert server.requests[-1]["body"]["top_p"] == 0.5

    raw = local.http.post("/v1/completions", json={"model": name, "prompt": "Once"})
    assert "cannot continue" in error_of(raw)


def test_a_stream_that_breaks_off_ends_with_an_error_and_is_not_repeated(local, server, add):
    name = add(server.url)
    server.reset()
    event = json.dumps({"choices": [{"delta": {"content": "Good"}}]})
    server.fail(200, f"data: {event}\n\n", Content_Type="text/event-stream")
    body = {"model": name, "messages": [{"role": "user", "content": "Hi"}], "stream": True}
    text = local.http.post("/v1/chat/completions", json=body).text
    assert (text.count("Good"), "broke off" in text, len(server.requests)) == (1, True, 1)


def test_requests_keep_to_the_concurrency(local, server, add):
    in_flight = threading.BoundedSemaphore(2)

    def refuse_a_third(_):
        if not in_flight.acquire(blocking=False):
            return 400, "too many", {}
        time.sleep(0.05)
        return in_flight.release()

    server.fault = refuse_a_third
    name = add(server.url, concurrency=2, evaluations=["score"])
    assert local.info(name)["family_friendly"]["failed"] == 0
    with ThreadPoolExecutor(8) as pool:
        assert set(pool.map(lambda _: local.chat(name).status_code, range(8))) == {200}


def test_scoring_leaves_the_machine_free_while_it_waits_for_replies(local, server, add):
    def use_the_machine():
        with local.ledger.locks.hold_if_free(MACHINE_LOCK, "a test"):
            pass

    local.at("before score: generate", use_the_machine)
    assert local.info(add(server.url, evaluations=["score"]))["family_friendly"]["samples"] == 8


@pytest.mark.parametrize("fault", ["hang", 502, 429])
def test_an_endpoint_that_fails_sits_out_and_loses_no_battle(
    local, server, add, monkeypatch, fault
):
    monkeypatch.setattr("services.arena.battles.MAX_ENDPOINT_SECONDS", 3)
    with EndpointServer() as failing:
        broken = add(failing.url)
        healthy = add(server.url)
        if fault == "hang":
            failing.hang()
        else:
            failing.fail(fault, Retry_After=60)
        response = local.http.post("/battles", json=HELLO)
        assert (response.status_code, broken in response.text) == (503, False)
        assert "It stays out of battles" in local.log(broken)

        failing.reset()
        other = add(server.url)
        for _ in range(5):
            assert vote_on_a_battle(local) == {healthy, other}
        assert failing.requests == []


def test_a_voter_gets_another_pair_when_an_endpoint_rejects_the_conversation(local, server, add):
    small, *others = (add(server.url, model=model) for model in ("small", "large", "larger"))

    def answer(request):
        model = request["body"]["model"]
        completion = json.dumps({"choices": [{"message": {"content": model}}]})
        return (400, "too long", {}) if model == "small" else (200, completion, {})

    server.fault = answer
    for _ in range(12):
        assert vote_on_a_battle(local) == set(others)
    assert "A battle was drawn again" in local.log(small)
    assert "stays out" not in local.log(small)
    exported = local.http.get(f"/models/{others[0]}/preferences").text.splitlines()
    assert json.loads(exported[0])["chosen"].strip() in ("large", "larger")


def test_a_profile_is_made_on_request_and_is_no_gpu_speed(local, server, add):
    name = add(server.url, price={"input": 1, "output": 2})
    assert "is an endpoint" in local.cli("evaluate", name, "--gpu", "l40s").stderr
    shown = local.cli("evaluate", name).stdout
    assert "not comparable with a GPU's profile" in " ".join(shown.split())
    record = local.info(name)
    assert [level["batch_size"] for level in record["endpoint"]["latencies"]] == [1]
    assert (record["latencies"], record["peak_throughput"], record["gpu_counts"]) == (None,) * 3
    for command in (["list"], ["leaderboard"], ["slots"]):
        assert local.cli(*command).returncode == 0
    local.http.get("/metrics").raise_for_status()


def test_the_console_shows_an_endpoint_and_chats_with_it(local, server, add):
    name = add(server.url, evaluations=["profile", "score"], extra_body={"route": "<b>"})
    with httpx.Client(base_url=local.url, follow_redirects=True) as browser:
        browser.get(local.http.post("/sign-in-links").json()["path"]).raise_for_status()
        assert "an endpoint" in browser.get("/mine").text
        page = browser.get(f"/s/{name}").text
        assert (server.url in page, "&lt;b&gt;" in page, KEY in page) == (True, True, False)
        assert "paddock resubmit" in browser.get(f"/submit?again={name}").text
        form = browser.get(f"/s/{name}/play").text
        hidden = re.findall(r'type="hidden" name="(\w+)" value="([^"]*)"', form)
        fields = {key: html.unescape(value) for key, value in hidden} | {"message": "Hi"}
        chat = browser.post(f"/s/{name}/play", data=fields).url
        until(lambda: server.text in browser.get(chat).text)
