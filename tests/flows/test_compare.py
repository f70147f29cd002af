"""`paddock compare` on a submission, endpoints and logged replies, with a chat model as judge."""

import json
import re
import threading

import pytest

from tests.support.endpoint_server import EndpointServer
from tests.support.judge_server import JudgeServer
from tests.support.platform import until

LOOP = "Well, " + "I like it and " * 8 + "that is all."
FINE = "It is down the road, on your left."


@pytest.fixture(scope="module")
def judge():
    with JudgeServer() as server:
        yield server


@pytest.fixture(scope="module")
def local(in_process, judge):
    settings = {
        "PADDOCK_JUDGE_URL": judge.url,
        "PADDOCK_JUDGE_MODEL": "wise",
        "PADDOCK_GPU_PRICES": '{"local": 2}',
        "PADDOCK_SLOTS": "1",
        "PADDOCK_MIN_AWAKE": "0",
    }
    with in_process(**settings) as running:
        yield running


@pytest.fixture(autouse=True)
def prefers_the_longer(judge):
    def decide(first, second):
        if len(str(first)) == len(str(second)):
            return "Verdict: tie"
        longer = "A" if len(str(first)) > len(str(second)) else "B"
        return f"{longer} says <more>.\nVerdict: {longer}"

    judge.decide = decide
    judge.requests.clear()


@pytest.fixture
def endpoint(local):
    """Adds an endpoint that always says `text`. Its server has the submission's id as `name`."""
    servers = []

    def add(text, **spec):
        server = EndpointServer()
        servers.append(server)
        body = {"url": server.url, "model": "prod", "evaluations": [], **spec}
        response = local.http.post("/models/submit_endpoint", json=body).raise_for_status()
        server.name = response.json()["submission_id"]
        local.settled(server.name)
        server.reset()
        server.text = text
        return server

    yield add
    for server in servers:
        server.__exit__()


@pytest.fixture
def compare(local, tmp_path):
    def run(*args, replies=(FINE,) * 10):
        rows = (
            [
                {"role": "user", "content": f"Where is house {n}?"},
                {"role": "assistant", "content": text},
            ]
            for n, text in enumerate(replies)
        )
        log = tmp_path / "log.jsonl"
        log.write_text("\n".join(json.dumps({"messages": each}) for each in rows))
        report = tmp_path / "report.html"
        done = local.cli("compare", *args, "--conversations", log, "--report", report)
        done.report = report.read_text() if report.exists() else None
        return done

    return run


def test_defects_overrule_the_judge_and_close_the_gate(endpoint, compare):
    name = endpoint(LOOP).name
    done = compare(name, "logged", "--fail-if-worse")
    assert done.returncode == 3, done.stderr
    first, verdict, reason = done.stdout.splitlines()[:3]
    assert first.startswith(f"The defects and the judge disagree: the judge prefers {name}")
    assert verdict == f"logged is better than {name}."
    assert "10 of 10, against 0. Mainly repetition (10 against 0)." in reason
    assert done.report.index("disagree") < done.report.index("<h1>logged is better")
    assert "Defects in A (10)" in done.report
    assert done.report.count("A says &lt;more&gt;.") == 10

    assert compare(name, "logged").returncode == 0
    assert compare("logged", name, "--fail-if-worse").returncode == 0


def test_judge_and_compare_agree_on_the_same_verdicts(local, endpoint, judge):
    names = [endpoint(text).name for text in (LOOP, FINE, "Go left.")]
    board = local.json("judge", *names, "--limit", 10)
    asked = len(judge.requests)
    ranks = {each["name"]: each["rank"] for each in board["standings"]}
    assert [ranks[name] for name in names] == [3, 1, 2]
    for pair in board["verdicts"]:
        result = local.json("compare", pair["a"], pair["b"], "--limit", 10, "--report", "/dev/null")
        assert (result["verdict"], result["reason"]) == (pair["verdict"], pair["reason"])
    assert len(judge.requests) == asked


def test_another_log_is_another_contestant(endpoint, compare):
    name = endpoint(FINE).name
    results = [
        json.loads(compare(name, "logged", "--json", replies=[text] * 10).stdout)
        for text in ("Go left.", f"{FINE} Mind the dog.")
    ]
    assert [each["winner"] for each in results] == [name, "logged"]


def test_failed_requests_are_counted_apart_and_retried(endpoint, compare):
    server = endpoint(FINE, price={"input": 100, "output": 1000})
    refusal = (400, "Too long for the context.", {})
    server.fault = lambda request: refusal if re.search("house [123]", str(request)) else None
    done = compare(server.name, "logged", "--fail-if-worse", "--json")
    side = json.loads(done.stdout)["a"]
    assert (side["failed_requests"], side["replies"], side["empty_replies"]) == (3, 7, 0)
    assert (side["defects"]["any"]["count"], side["cost"]["dollars"]) == (0, pytest.approx(6.1))
    assert (done.returncode, "3 of 10 pairs of replies have no verdict" in done.stderr) == (1, True)
    assert "Failed (3)" in done.report

    server.fault = lambda _: None
    server.requests.clear()
    assert compare(server.name, "logged", "--fail-if-worse").returncode == 0
    assert len(server.requests) == 3


def test_requests_that_always_fail_are_not_taken_for_an_outage(endpoint, compare):
    server = endpoint(FINE, concurrency=1)
    crash = (500, "It crashed.", {})
    server.fault = lambda request: crash if re.search("house [02468]", str(request)) else None
    for count in (10, 11):  # The second run retries five failures, and has a new conversation.
        done = compare(server.name, "logged", "--json", replies=[FINE] * count)
        assert done.returncode == 0, done.stderr
        assert json.loads(done.stdout)["a"]["failed_requests"] == 5


def test_judge_says_why_a_new_judge_gave_no_verdict(local, endpoint, tmp_path):
    a, b = endpoint(FINE), endpoint(FINE)
    a.fail(400, "Too long for the context.")
    rubric = tmp_path / "rubric.md"
    rubric.write_text(" \n")
    command = ("judge", a.name, b.name, "--limit", 2, "--rubric", rubric)
    assert "is empty" in local.cli(*command).stderr
    rubric.write_text("Be kind.")
    done = local.cli(*command)
    assert done.returncode == 0, done.stderr
    assert "2 of 2 pairs of replies have no verdict: for 2 a request failed." in done.stdout


def test_an_endpoint_that_is_down_is_an_error_and_not_a_loss(endpoint, compare):
    server = endpoint(FINE)
    server.fail(401, "Wrong key.")
    done = compare(server.name, "logged", "--fail-if-worse")
    assert (done.returncode, done.report) == (1, None)
    assert server.name in done.stderr and "401" in done.stderr


def test_a_rubric_reaches_the_judge_and_gets_verdicts_of_its_own(
    endpoint, compare, judge, tmp_path
):
    name = endpoint("Go left.").name
    compare(name, "logged")
    judge.requests.clear()
    rubric = tmp_path / "rubric.md"
    rubric.write_text("Be <brief>.")
    assert "Be &lt;brief&gt;." in compare(name, "logged", "--rubric", rubric).report
    assert ["Be <brief>." in each["messages"][0]["content"] for each in judge.requests] == [
        True
    ] * 20
    refused = compare(name, "logged", "--rubric", rubric, "--judge", "some/reward-model")
    assert "cannot read a rubric" in refused.stderr


def test_turns_show_a_model_that_decays(endpoint, compare):
    stuck, fresh = endpoint(FINE), endpoint(FINE)
    sayings = {1: FINE, 3: "You will see a red door there.", 5: "Knock twice, and wait a while."}

    def answer(request):
        text = sayings[len(request["body"]["messages"])]
        return 200, json.dumps({"choices": [{"message": {"content": text}}]}), {}

    fresh.fault = answer
    done = compare(stuck.name, fresh.name, "--turns", 3, "--json")
    result = json.loads(done.stdout)
    decay = [(each["defective_a"], each["defective_b"]) for each in result["turns"]]
    assert decay == [(0, 0), (10, 0), (10, 0)]
    assert (result["winner"], "Mainly echo" in result["reason"]) == (fresh.name, True)
    assert "Turn by turn" in done.report
    later = result["exchanges"][0]["rounds"][1]
    assert later["asked_a"] == later["asked_b"] is not None


def test_a_submission_can_play_the_user(endpoint, compare):
    a, b, user = endpoint(FINE), endpoint("Go left."), endpoint("And then?")
    done = compare(a.name, b.name, "--turns", 2, "--user", user.name, "--limit", 1)
    assert done.returncode == 0, done.stderr
    assert a.requests[-1]["body"]["messages"][-1] == {"role": "user", "content": "And then?"}
    heard = {each["body"]["messages"][-1]["content"] for each in user.requests}
    assert heard == {FINE, "Go left."}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (("logged", "--turns", 2), "Logged replies cannot carry a conversation on."),
        (("logged", "--turns", 0), "turns: Input should be greater than or equal to 1"),
        (("logged", "--user", "x"), "speaks only after the first turn"),
    ],
)
def test_options_that_do_not_go_together_are_refused(endpoint, compare, options, message):
    done = compare(endpoint(FINE).name, *options)
    assert (done.returncode, message in done.stderr) == (1, True), done.stderr


@pytest.mark.parametrize("stage", ["profile: sweep", "score: generate"])
def test_a_comparison_does_not_wait_for_a_running_evaluation(local, tiny, endpoint, stage):
    flow = stage.partition(":")[0]
    started, compared = threading.Event(), []

    def until_a_judge_run_waits():
        started.set()
        until(lambda: any("judge run" in lock for lock in local.ledger.locks.held()))

    production = endpoint(FINE).name
    local.at(f"before {stage}", until_a_judge_run_waits)
    name = local.submit(tiny, quantization="none", evaluations=[flow])
    assert started.wait(120)
    local.at("after judge: diagnose", lambda: compared.append(local.info(name)))
    local.json("compare", name, production, "--limit", 2, "--report", "/dev/null")

    [meanwhile] = compared
    assert (meanwhile["latencies"], meanwhile["family_friendly"]) == (None, None)
    record = local.settled(name)
    assert {run["outcome"] for run in record["runs"]} == {"completed"}
    assert record["latencies"] if flow == "profile" else record["family_friendly"]["samples"] == 8
    local.tear_down(name)


def test_the_report_shows_truncation_disk_and_cost_but_no_unequal_speeds(
    local, tiny, endpoint, tmp_path
):
    name = local.submit(tiny, quantization="none", evaluations=[])
    local.settled(name)
    chats = [{"instruction": "Hi"}, {"instruction": "Tell me more. " * 400}]
    options = ("--conversations", "-", "--report", tmp_path / "report.html")
    done = local.cli("compare", name, endpoint(FINE).name, *options, stdin=json.dumps(chats))
    assert f"{name} did not see the whole conversation in 1 of 2 prompts" in done.stdout
    assert "($2 an hour, always busy at" in done.stdout
    assert "not measured under the same load" in done.stdout
    report = (tmp_path / "report.html").read_text()
    assert ">Disk<" in report and ">Speed<" not in report and "Truncated (1)" in report
