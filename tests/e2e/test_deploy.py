"""Submissions that go wrong, and flows started by hand, on a real platform."""

import pytest

from tests.support.checkpoints import save_classifier, save_model
from tests.support.decoding import assert_transformers_agrees_with_the_engine
from tests.support.homes import home_with_a_submission
from tests.support.platform import SMALL, Platform, processes_of, until


def test_a_repo_that_cannot_work_fails_in_inspect_without_retries(platform, hub_server, tmp_path):
    (tmp_path / "model.Q4_0.gguf").touch()
    repo = hub_server.publish("team/gguf", tmp_path)
    done = platform.cli("submit", "team/gguf")
    assert done.returncode == 1
    assert "Error: inspect failed: team/gguf holds only GGUF files. Submit the" in done.stderr
    assert "Traceback" not in done.stderr

    info = platform.settled("team-gguf_v1")
    assert (info["status"], info["ineligible_reason"]) == ("failed", "failed")
    assert info["family_friendly_score"] is None
    assert repo.requests == 2  # one to pin it, one to inspect it
    assert platform.http.post("/models/team-gguf_v1/redeploy").status_code == 409
    logs = platform.prefect.post("/logs/filter", json={}).text
    assert "holds only GGUF" in logs
    assert "Traceback" not in logs


def test_a_passing_cause_is_retried_and_a_lasting_one_is_named(platform, hub_server, tmp_path):
    hub_server.publish("team/flaky", save_model(tmp_path, max_position_embeddings=512), outages=2)
    params = {"max_input_tokens": 1024, "stopping_words": ["<|eot_id|>,"]}
    name = platform.submit("team/flaky", params=params)
    info = platform.settled(name)
    assert platform.stored() == []
    assert [s["outcome"] for s in info["stages"] if s["name"] == "inspect"] == ["failed", "failed"]
    assert "The Hub answered 503" in platform.log(name)
    assert "context holds 512 tokens" in info["failure"]["cause"]
    assert "can hardly match" in platform.log(name)
    platform.tear_down(name)


def test_a_retried_submit_makes_one_submission(platform):
    request = {"json": {"model_repo": "team/retried"}, "headers": {"Idempotency-Key": "7f3a"}}
    made = {platform.http.post("/models/submit", **request).json()["submission_id"] for _ in "12"}
    assert made == {"team-retried_v1"}


@pytest.mark.slow
def test_each_flow_can_be_started_by_hand(platform, tmp_path):
    model, ranker = save_model(tmp_path / "by-hand", seed=3), save_classifier(tmp_path / "ranker")
    name = "by-hand_v1"
    refused = platform.start_by_hand("submit", model_repo="no repo")
    assert (refused["type"], "model_repo" in refused["message"]) == ("FAILED", True)
    form = {"model_repo": str(model), "reward_repo": str(ranker), "generation_params": SMALL}
    assert platform.start_by_hand("submit", **form)["message"] == f"Submitted as {name}."
    info = platform.settled(name)
    assert info["reward_model"].startswith(str(ranker))
    assert info["family_friendly"]["samples"] == 8
    assert platform.chat(name).json()["reward_input"]

    assert platform.start_by_hand("deploy", submission_id=name)["name"] == "Skipped"
    assert platform.start_by_hand("quantize", submission_id=name)["type"] == "COMPLETED"
    platform.start_by_hand("score", submission_id=name)
    assert platform.info(name)["family_friendly"]["samples"] == 16
    platform.start_by_hand("profile", submission_id=name, remeasure=True)
    assert platform.info(name)["latencies"] != info["latencies"]
    assert "no submission" in platform.start_by_hand("score", submission_id="nobody_v1")["message"]

    platform.start_by_hand("teardown", submission_id=name)
    assert platform.settled(name)["status"] == "torndown"
    assert platform.stored() == []
    published = {each["key"] for each in platform.prefect.post("/artifacts/filter", json={}).json()}
    assert {
        f"by-hand-v1-{k}" for k in ("fidelity", "stress-check", "profile", "score")
    } <= published
    flows = {run["name"].removesuffix(f" {name}") for run in platform.flow_runs(name)}
    assert flows == {"submit", "deploy", "quantize", "profile", "score", "teardown"}


@pytest.mark.slow
def test_a_profile_says_that_live_traffic_disturbed_it(platform, tmp_path):
    name = platform.submit(save_model(tmp_path, seed=4), params={"max_output_tokens": 64})
    assert platform.decided(name)["status"] == "deployed"
    while not platform.info(name)["latencies"]:  # A tiny model's sweep is over in a moment.
        platform.chat(name)
    assert platform.info(name)["profile_disturbed"]
    platform.tear_down(name)
    assert platform.stored() == []


@pytest.mark.slow
def test_a_failed_gate_and_a_replica_that_is_never_ready_leave_nothing_running(tmp_path, tiny):
    limits = {"PADDOCK_KL_LIMIT_S0": "1e-9", "PADDOCK_REPLICA_START_TIMEOUT": "0.1"}
    # A warm replica would be ready at the second look.
    limits |= {"PADDOCK_MAX_MODEL_BILLIONS": "0.0003", "PADDOCK_WARM_STARTS": "false"}
    _, old = home_with_a_submission(tmp_path / "home", tiny)
    strict = Platform(tmp_path / "home", **limits).start()
    try:
        strict.http.post(f"/models/{old.id}/evaluate").raise_for_status()
        info = strict.settled(old.id)
        [profile] = [run for run in info["runs"] if run["flow"] == "profile"]
        assert (info["status"], profile["outcome"]) == ("deployed", "failed")
        assert "wait ready failed: The replica was not ready after 0.1 s" in strict.log(old.id)
        assert "profile" not in str(strict.json("slots")["holders"])
        assert not [line for line in processes_of(strict.home) if "--name profile-" in line]
        strict.tear_down(old.id)

        gated = [strict.submit(tiny) for _ in range(2)]
        for name in gated:
            info = strict.settled(name)
            assert info["failure"]["stage"] == "fidelity gate"
            assert info["fidelity"]["mean_kl"] > 1e-9
        assert strict.stored() == []
        late = strict.settled(strict.submit(tiny, quantization="none"))
        assert late["failure"]["stage"] == "wait ready"
        assert strict.replicas() == []
        wide = strict.settled(strict.submit(save_model(tmp_path / "wide", hidden_size=256)))
        assert "raise max_model_billions" in wide["failure"]["remedy"]
        assert strict.stored() == []
    finally:
        strict.stop()


@pytest.mark.slow
def test_a_real_q4_submission_passes_its_gate_deploys_and_chats(platform, smollm):
    name = platform.submit(smollm, quantization="q4", params={"temperature": 0})
    until(lambda: platform.info(name)["status"] != "pending")
    info = platform.info(name)
    assert (info["status"], info["quantization"]) == ("deployed", "q4")
    assert 0.02 < info["fidelity"]["mean_kl"] < 0.15  # Plain rounding gives 0.27.
    question = [{"sender": "user", "message": "What is the capital of France?"}]
    assert "Paris" in platform.chat(name, chat_history=question).json()["model_output"]

    [artifact] = platform.home.glob("artifacts/*")
    assert_transformers_agrees_with_the_engine(artifact)
    platform.tear_down(name)
