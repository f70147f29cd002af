"""Reuse by content, on a real platform."""

from tests.support.checkpoints import save_model
from tests.support.platform import until


def weight_downloads(repo):
    return [name for name in repo.downloads if name.endswith(".safetensors")]


def test_a_second_submission_shares_everything_and_the_last_one_out_removes_it(
    platform, hub_server, tiny
):
    repo = hub_server.publish("team/shared", tiny)
    first = platform.submit("team/shared")
    before = platform.settled(first)
    downloads, replicas, stored = list(repo.downloads), platform.replicas(), platform.stored()
    assert len(replicas) == 1

    second = platform.submit("team/shared", params={"temperature": 0.5}, formatter="chatml")
    after = platform.settled(second)
    assert (first, second, after["status"]) == ("team-shared_v1", "team-shared_v2", "deployed")
    assert (repo.downloads, platform.replicas(), platform.stored()) == (downloads, replicas, stored)
    assert not any(run["name"].startswith("quantize") for run in platform.flow_runs(second))
    assert "sweep" not in [stage["name"] for stage in after["stages"]]
    assert (after["fidelity"], after["latencies"]) == (before["fidelity"], before["latencies"])
    assert platform.chat(second).json()["model_input"].startswith("<|im_start|>system")
    assert platform.chat(first).json()["model_input"].startswith("Bot's Persona")

    platform.tear_down(first)
    assert platform.chat(first).status_code == 409
    assert platform.chat(second).status_code == 200
    assert platform.replicas() == replicas

    platform.tear_down(second)
    assert (platform.replicas(), platform.stored()) == ([], [])
    assert platform.info(second)["latencies"] == after["latencies"]


def test_simultaneous_submissions_build_once_and_survive_the_builders_teardown(
    platform, hub_server, tmp_path
):
    repo = hub_server.publish("team/racing", save_model(tmp_path, seed=1), held=True)
    names = [platform.submit("team/racing") for _ in range(2)]
    for name in names:
        platform.in_stage(name, "quantize")
    assert repo.asked_for_weights.wait(120)

    [builder] = [n for n in names if any(r["flow"] == "quantize" for r in platform.info(n)["runs"])]
    [other] = set(names) - {builder}
    assert platform.json("teardown", builder)["status"] == "torndown"
    repo.open.set()

    assert platform.decided(other)["status"] == "deployed"
    assert platform.chat(other).status_code == 200
    assert weight_downloads(repo) == ["model.safetensors"]
    runs = [run["name"] for name in names for run in platform.flow_runs(name)]
    assert sum(name.startswith("quantize") for name in runs) == 1
    assert builder not in platform.log(other)
    assert other not in platform.log(builder)
    assert "Fidelity" in platform.log(other)
    assert "Fidelity" not in platform.log(builder)
    assert "%s" not in platform.log(other)

    platform.in_stage(other, "sweep")
    platform.tear_down(other)
    assert (platform.replicas(), platform.stored()) == ([], [])
    assert "failed" not in [run["outcome"] for run in platform.info(other)["runs"]]


def test_a_build_that_nobody_wants_any_more_is_cancelled(platform, hub_server, tmp_path):
    repo = hub_server.publish("team/unwanted", save_model(tmp_path, seed=2), held=True)
    name = platform.submit("team/unwanted")
    assert repo.asked_for_weights.wait(120)
    platform.http.post(f"/models/{name}/teardown")
    repo.open.set()

    outcomes = {run["flow"]: run["outcome"] for run in platform.settled(name)["runs"]}
    assert outcomes == {"deploy": "cancelled", "quantize": "cancelled", "teardown": "completed"}
    assert platform.stored() == []
    states = {"CANCELLED", "COMPLETED"}
    until(lambda: {run["state_type"] for run in platform.flow_runs(name)} == states)


def test_a_private_repo_is_shared_only_with_those_who_can_read_it(platform, hub_server, tiny):
    hub_server.publish("ada/private", tiny, token="hf_ada_secret")
    ada, bob = platform.developer("ada"), platform.developer("bob")
    hers = platform.submit("ada/private", ada, hf_auth_token="hf_ada_secret", quantization="none")
    assert platform.decided(hers)["status"] == "deployed"
    assert platform.info(hers)["missing"]["fidelity"] == "not quantized"

    his = platform.submit("ada/private", bob, quantization="none")
    failure = platform.decided(his)["failure"]
    assert (failure["stage"], "private" in failure["cause"]) == ("inspect", True)
    assert platform.chat(hers, bob).status_code == 403

    files = [path for path in platform.home.rglob("*") if path.suffix.startswith((".db", ".log"))]
    assert len(files) > 3
    assert not [path for path in files if b"hf_ada_secret" in path.read_bytes()]
    assert "hf_ada_secret" not in str(platform.info(hers))
    platform.tear_down(hers, his)
