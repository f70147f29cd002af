"""Submissions share sources, artifacts, replicas and profiles by content."""

import threading

from tests.support.checkpoints import save_model
from tests.support.platform import until


def weight_downloads(repo):
    return [name for name in repo.downloads if name.endswith(".safetensors")]


def test_a_second_submission_shares_everything_and_the_last_teardown_removes_it(
    local, hub_server, tiny
):
    repo = hub_server.publish("team/shared", tiny)
    first = local.submit("team/shared")
    before = local.settled(first)
    downloads, replicas, stored = list(repo.downloads), local.replicas(), local.stored()
    assert len(replicas) == 1

    second = local.submit("team/shared", params={"temperature": 0.5}, formatter="chatml")
    after = local.settled(second)
    assert (first, second, after["status"]) == ("team-shared_v1", "team-shared_v2", "deployed")
    assert (repo.downloads, local.replicas(), local.stored()) == (downloads, replicas, stored)
    assert not any(run["name"].startswith("quantize") for run in local.flow_runs(second))
    assert "sweep" not in [stage["name"] for stage in after["stages"]]
    assert (after["fidelity"], after["latencies"]) == (before["fidelity"], before["latencies"])
    assert local.chat(second).json()["model_input"].startswith("<|im_start|>system")
    assert local.chat(first).json()["model_input"].startswith("Bot's Persona")

    local.tear_down(first)
    assert local.chat(first).status_code == 409
    assert local.chat(second).status_code == 200
    assert local.replicas() == replicas

    local.tear_down(second)
    assert (local.replicas(), local.stored()) == ([], [])
    assert local.info(second)["latencies"] == after["latencies"]


def test_simultaneous_submissions_build_once_and_survive_the_builders_teardown(
    local, hub_server, tmp_path
):
    repo = hub_server.publish("team/racing", save_model(tmp_path, seed=1), held=True)
    names = [local.submit("team/racing") for _ in range(2)]
    for name in names:
        local.in_stage(name, "quantize")
    assert repo.asked_for_weights.wait(120)

    [builder] = [n for n in names if any(r["flow"] == "quantize" for r in local.info(n)["runs"])]
    [other] = set(names) - {builder}
    assert local.json("teardown", builder)["status"] == "torndown"
    sweeping = threading.Event()

    def until_torn_down():
        sweeping.set()
        until(lambda: local.info(other)["status"] == "torndown")

    local.at("before profile: sweep", until_torn_down)
    repo.open.set()

    assert local.decided(other)["status"] == "deployed"
    assert local.chat(other).status_code == 200
    assert weight_downloads(repo) == ["model.safetensors"]
    runs = [run["name"] for name in names for run in local.flow_runs(name)]
    assert sum(name.startswith("quantize") for name in runs) == 1
    assert builder not in local.log(other)
    assert other not in local.log(builder)
    assert "Fidelity" in local.log(other)
    assert "Fidelity" not in local.log(builder)
    assert "%s" not in local.log(other)

    assert sweeping.wait(120)
    local.tear_down(other)
    assert (local.replicas(), local.stored()) == ([], [])
    assert "failed" not in [run["outcome"] for run in local.info(other)["runs"]]


def test_a_build_that_nobody_wants_any_more_is_cancelled(local, hub_server, tmp_path):
    repo = hub_server.publish("team/unwanted", save_model(tmp_path, seed=2), held=True)
    name = local.submit("team/unwanted")
    assert repo.asked_for_weights.wait(120)
    local.http.post(f"/models/{name}/teardown")
    repo.open.set()

    outcomes = {run["flow"]: run["outcome"] for run in local.settled(name)["runs"]}
    assert outcomes == {"deploy": "cancelled", "quantize": "cancelled", "teardown": "completed"}
    assert local.stored() == []
    states = {"CANCELLED", "COMPLETED"}
    until(lambda: {run["state_type"] for run in local.flow_runs(name)} == states)


def test_a_private_repo_is_shared_only_with_those_who_can_read_it(local, hub_server, tiny):
    hub_server.publish("ada/private", tiny, token="hf_ada_secret")
    ada, bob = local.developer("ada"), local.developer("bob")
    hers = local.submit("ada/private", ada, hf_auth_token="hf_ada_secret", quantization="none")
    assert local.decided(hers)["status"] == "deployed"
    assert local.info(hers)["missing"]["fidelity"] == "not quantized"

    his = local.submit("ada/private", bob, quantization="none")
    failure = local.decided(his)["failure"]
    assert (failure["stage"], "private" in failure["cause"]) == ("inspect", True)
    assert local.chat(hers, bob).status_code == 403

    files = [path for path in local.home.rglob("*") if path.suffix.startswith((".db", ".log"))]
    assert {path.suffix for path in files} >= {".db", ".log"}
    assert not [path for path in files if b"hf_ada_secret" in path.read_bytes()]
    assert "hf_ada_secret" not in str(local.info(hers))
    local.tear_down(hers, his)
