"""What only a real Prefect server can show: forms, graphs, subflows, retries and limits."""

import json
import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from datetime import timedelta
from graphlib import TopologicalSorter
from itertools import pairwise
from pathlib import Path
from types import SimpleNamespace

import pytest
from prefect.settings import PREFECT_API_AUTH_STRING, PREFECT_API_URL, temporary_settings

from blocks.settings import Settings
from domain.errors import Outage, PaddockError
from flows.support import lost_runs
from services.context import Context
from services.runs import dispatch
from tests.support.adapters import save_adapter
from tests.support.checkpoints import save_model
from tests.support.platform import SMALL, until
from tests.support.preferences import preference_file
from tests.support.servers import free_port

ARCHITECTURE = Path(__file__).parents[2] / "docs" / "architecture.md"
FLOWS = sorted(
    path.stem.replace("_", "-") for path in (Path(__file__).parents[2] / "flows").glob("[a-z]*.py")
)
LATER = {"type": "SCHEDULED", "state_details": {"scheduled_time": "2100-01-01T00:00:00Z"}}


@contextmanager
def as_a_flow(platform, login=None, url=None):
    """Yield the context that a flow on the platform has, and call its Prefect server."""
    settings = {
        PREFECT_API_URL: f"{url or platform.prefect_url}/api",
        PREFECT_API_AUTH_STRING: login or (platform.home / "prefect.key").read_text(),
    }
    with temporary_settings(settings):
        yield Context.configured(Settings(home=platform.home))


def run_id(state):
    return state["state_details"]["flow_run_id"]


@pytest.fixture(scope="module")
def runs(platform, tiny_classifier, tmp_path_factory):
    """One run of each flow, through all its stages. Top-level runs are started as from the UI."""
    folder = tmp_path_factory.mktemp("by-hand")
    name = "by-hand_v1"
    save_adapter(folder / "by-hand", save_model(folder / "base", seed=3))
    form = {
        "model_repo": str(folder / "by-hand"),
        "reward_repo": str(tiny_classifier),
        "generation_params": SMALL,
    }
    states = {"submit": platform.start_by_hand("submit", **form)}
    info = platform.settled(name)
    ids = {run["flow"]: run["prefect_run_id"] for run in info["runs"]}
    other = platform.json("resubmit", name)["submission_id"]
    platform.settled(other)

    (chats := folder / "chats.jsonl").write_text(
        '{"messages": [{"role": "user", "content": "Hi"}]}'
    )
    (preferences := folder / "preferences.jsonl").write_text(preference_file(80))
    judge = {"submissions": [name, other], "conversations": str(chats)}
    states["judge"] = platform.start_by_hand("judge", **judge, judge_repo=str(tiny_classifier))
    states["train-reward"] = platform.start_by_hand("train-reward", preferences=str(preferences))
    states["leaderboard"] = platform.start_by_hand("leaderboard")
    states["reconcile"] = until(
        lambda: (state := platform.start_by_hand("reconcile"))["name"] != "Skipped" and state
    )
    states["teardown"] = platform.start_by_hand("teardown", submission_id=other)
    yield SimpleNamespace(
        name=name, info=info, states=states, ids=ids | {f: run_id(s) for f, s in states.items()}
    )
    platform.tear_down(name)
    if platform.json("rankers")["default"] != "built-in":
        platform.json("rankers", "--rollback")


def documented_edges(flow):
    """The edges of the flow's graph on the architecture page, between stage names."""
    [graph] = re.findall(rf"subgraph {flow}\b.*?\n(.*?)\n\s*end\n", ARCHITECTURE.read_text(), re.S)
    names = dict(re.findall(r'(\w+)\["(.+?)"\]', graph))
    edges = set()
    for line in re.sub(r'\[".+?"\]', "", graph).splitlines():
        chain = re.split(r" (?:-->|-\.->) ", line.strip())
        edges |= {(names[a], names[b]) for a, b in pairwise(chain)}
    return set(names.values()), edges


def actual_edges(platform, flow_run_id):
    """The stages and edges that Prefect's UI draws. Repeats of one stage count as one node."""
    graph = platform.prefect.get(f"/flow_runs/{flow_run_id}/graph-v2").json()
    nodes = {key: node for key, node in graph["nodes"] if node["kind"] == "task-run"}
    names = {
        key: re.sub(r":.*| at concurrency.*", "", node["label"]) for key, node in nodes.items()
    }
    edges = {
        (names[p["id"]], names[key])
        for key in nodes
        for p in nodes[key]["parents"]
        if p["id"] in names
    }
    return set(names.values()), {(a, b) for a, b in edges if a != b}


def without_implied(edges):
    """Drop each edge that a longer path implies."""
    parents = {b: {a for a, end in edges if end == b} for _, b in edges}
    ancestors = {}
    for node in TopologicalSorter(parents).static_order():
        ancestors[node] = {each for p in parents.get(node, ()) for each in (p, *ancestors[p])}
    return {(a, b) for a, b in edges if not any(a in ancestors[p] for p in parents[b])}


@pytest.mark.slow
@pytest.mark.parametrize("flow", FLOWS)
def test_the_architecture_page_draws_the_graph_that_prefect_does(platform, runs, flow):
    stages, edges = documented_edges(flow)
    until(
        lambda: actual_edges(platform, runs.ids[flow])[0] >= stages, 30
    )  # They arrive in batches.
    actual_stages, actual = actual_edges(platform, runs.ids[flow])
    assert (actual_stages, without_implied(actual)) == (stages, edges)


@pytest.mark.slow
def test_deploy_has_profile_and_score_as_subflows_and_links_to_quantize(platform, runs):
    deploy = runs.ids["deploy"]
    children = {"flow_runs": {"parent_flow_run_id": {"any_": [deploy]}}}
    subflows = platform.prefect.post("/flow_runs/filter", json=children).json()
    assert {run["id"] for run in subflows} == {runs.ids["profile"], runs.ids["score"]}
    own = {"artifacts": {"flow_run_id": {"any_": [deploy]}}}
    artifacts = platform.prefect.post("/artifacts/filter", json=own).text
    assert f"(/v2/runs/flow-run/{runs.ids['quantize']})" in artifacts


@pytest.mark.slow
def test_each_flow_can_be_started_from_its_form(platform, runs, tiny_classifier):
    name = runs.name
    assert {state["type"] for state in runs.states.values()} == {"COMPLETED"}
    assert runs.states["submit"]["message"] == f"Submitted as {name}."
    assert runs.info["reward_model"].startswith(str(tiny_classifier))
    assert platform.info("by-hand_v2")["status"] == "torndown"
    refused = platform.start_by_hand("submit", model_repo="no repo")
    assert (refused["type"], "model_repo" in refused["message"]) == ("FAILED", True)

    assert platform.start_by_hand("deploy", submission_id=name)["name"] == "Skipped"
    assert platform.start_by_hand("quantize", submission_id=name)["type"] == "COMPLETED"
    platform.start_by_hand("score", submission_id=name)
    assert platform.info(name)["family_friendly"]["samples"] == 16
    platform.start_by_hand("profile", submission_id=name, remeasure=True)
    assert platform.info(name)["latencies"] != runs.info["latencies"]
    assert "no submission" in platform.start_by_hand("score", submission_id="nobody_v1")["message"]

    published = {each["key"] for each in platform.prefect.post("/artifacts/filter", json={}).json()}
    kinds = ("fidelity", "stress-check", "profile", "score")
    assert {f"by-hand-v1-{kind}" for kind in kinds} | {"model-judged", "reward-v1"} <= published
    flows = {run["name"].removesuffix(f" {name}") for run in platform.flow_runs(name)}
    assert flows == {"submit", "deploy", "quantize", "profile", "score"}


def test_prefect_retries_a_transient_error_and_logs_no_traceback(platform, hub_server, tmp_path):
    (tmp_path / "model.Q4_0.gguf").touch()
    hub_server.publish("e2e/gguf", tmp_path, outages=2)  # The API's own request takes the first.
    done = platform.cli("submit", "e2e/gguf")
    assert (done.returncode, "e2e/gguf holds only GGUF files" in done.stderr) == (1, True)
    info = platform.settled("e2e-gguf_v1")
    assert [s["outcome"] for s in info["stages"] if s["name"] == "inspect"] == ["failed", "failed"]

    [deploy] = [run["prefect_run_id"] for run in info["runs"] if run["flow"] == "deploy"]
    own = {"logs": {"flow_run_id": {"any_": [deploy]}}}
    until(lambda: "holds only GGUF" in platform.prefect.post("/logs/filter", json=own).text)
    assert "Traceback" not in platform.prefect.post("/logs/filter", json=own).text


def test_a_second_platform_in_the_same_home_is_refused(platform):
    done = platform.cli("up", "--port", "0")
    assert (done.returncode, "already run" in done.stderr) == (1, True)
    assert platform.http.get("/models/").status_code == 200


def test_prefect_accepts_30_runs_from_concurrent_writers(platform):
    with ThreadPoolExecutor(10) as pool:
        answers = list(pool.map(lambda _: platform.create_run(LATER), range(30)))
    for answer in (each for each in answers if each.is_success):
        platform.prefect.delete(f"/flow_runs/{answer.json()['id']}")
    assert [answer.status_code for answer in answers] == [201] * 30


def test_only_a_transport_error_or_a_5xx_is_an_outage(platform):
    with (
        as_a_flow(platform, login="admin:wrong"),
        pytest.raises(PaddockError, match="401") as refused,
    ):
        dispatch.start_scheduled("leaderboard", "any")
    assert not isinstance(refused.value, Outage)
    with as_a_flow(platform, url=f"http://127.0.0.1:{free_port()}"), pytest.raises(Outage):
        dispatch.start_scheduled("leaderboard", "any")


@pytest.mark.slow
def test_the_doctor_checks_prefect(platform):
    def finding():
        findings = json.loads(platform.cli("doctor", "--json", **platform.variables).stdout)
        return {each["check"]: each for each in findings}["prefect"]

    assert finding()["ok"]
    login = (key := platform.home / "prefect.key").read_text()
    key.write_text("admin:wrong")
    try:
        assert "401" in finding()["detail"]
    finally:
        key.write_text(login)


def test_a_run_that_has_ended_but_not_yet_reported_to_prefect_is_not_marked_dead(
    platform, monkeypatch
):
    monkeypatch.setattr(lost_runs, "HEARTBEAT_GRACE", timedelta())
    ended, dead = (platform.create_run({"type": "RUNNING"}).json()["id"] for _ in range(2))
    with as_a_flow(platform) as context:
        with context.ledger.locks.heartbeat(ended, print):
            pass
        found = lost_runs.end_dead(context)
    platform.prefect.delete(f"/flow_runs/{ended}")
    assert (ended in found, dead in found) == (False, True)


@pytest.mark.slow
def test_only_the_oldest_runs_held_by_a_concurrency_limit_are_retried(platform):
    deployment = platform.prefect.get("/deployments/name/leaderboard/default").json()["id"]

    def tries():
        states = (
            platform.prefect.get("/flow_run_states/", params={"flow_run_id": id}) for id in ids
        )
        return [str(each.json()).count("AwaitingConcurrencySlot") for each in states]

    with as_a_flow(platform) as context, context.ledger.locks.hold("leaderboard", "a test"):
        path = f"/deployments/{deployment}/create_flow_run"
        ids = [platform.prefect.post(path, json={}).json()["id"] for _ in range(6)]
        until(lambda: max(tries()) >= 3, seconds=120)
        assert tries()[-1] <= 1
    until(lambda: platform.prefect.get(f"/flow_runs/{ids[-1]}").json()["state_type"] == "COMPLETED")
