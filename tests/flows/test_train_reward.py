"""The `train-reward` flow."""

import json
import random
from concurrent.futures import ThreadPoolExecutor
from statistics import fmean

import pytest

from domain.errors import Unavailable
from domain.evaluation.default_ranker import ENCODER, NAME
from services.evaluation import reward_files
from tests.support.prefect_stand_in import Killed
from tests.support.preferences import preference_file


@pytest.fixture
def local(in_process, tiny):
    settings = {
        "PADDOCK_REWARD_BASE_REPO": str(tiny),
        "PADDOCK_REWARD_BASELINE_REPO": str(tiny),
        "PADDOCK_REWARD_LEARNING_RATE": "0.003",
        "PADDOCK_REWARD_EPOCHS": "4",
    }
    with in_process(**settings) as running:
        yield running


def chat(number):
    return {"chat_history": [{"sender": "user", "message": f"Message {number}"}]}


def letter_share(text):
    """The simulated voters' preference: the share of letters, which is independent of length."""
    return sum(map(str.isalpha, text)) / max(1, len(text))


@pytest.mark.slow
def test_votes_train_a_ranker_that_new_submissions_follow_but_shuffled_votes_do_not(local, tiny):
    assert (
        "needs 200 votes that prefer one reply, and there are 0" in local.cli("train-reward").stderr
    )
    options = {
        "quantization": "none",
        "params": {"best_of": 1, "top_k": 500, "max_output_tokens": 2},
    }
    old = [local.submit(tiny, **options) for _ in range(2)]
    for name in old:
        local.settled(name)

    def vote(number):
        request = chat(number) | {"user_id": f"voter {number % 50}"}
        opened = local.http.post("/battles", json=request).raise_for_status().json()
        a, b = letter_share(opened["reply_a"]), letter_share(opened["reply_b"])
        ballot = {"vote": "tie" if abs(a - b) <= 0.3 else "a" if a > b else "b"}
        local.http.post(f"/battles/{opened['battle_id']}/vote", json=ballot).raise_for_status()

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(vote, range(850)))

    rows = list(map(json.loads, local.cli("export").stdout.splitlines()))
    for row in random.Random(0).sample(rows, len(rows) // 2):
        row["chosen"], row["rejected"] = row["rejected"], row["chosen"]
    shuffled = local.cli("train-reward", "-", stdin="\n".join(map(json.dumps, rows)))
    assert (shuffled.returncode, "Not promoted" in shuffled.stdout) == (0, True)
    assert local.json("rankers")["default"] == "built-in"

    def kill_after_the_first_checkpoint(
        context, version, trainer, real=reward_files.save_checkpoint
    ):
        steps.append(trainer.step)
        if len(steps) == 1:
            real(context, version, trainer)
            raise Killed

    steps = []
    local.patch.setenv("PADDOCK_REWARD_CHECKPOINT_INTERVAL", "0")
    local.patch.setattr(reward_files, "save_checkpoint", kill_after_the_first_checkpoint)
    training = local.json("train-reward")
    assert steps == list(range(1, len(steps) + 1))  # It was restarted, and repeated no step.
    report = training["report"]
    assert (training["promoted"], report["trained"]["low"] > 0.5) == (True, True)
    assert report["trained_on"] + report["held_out"] == len(rows)
    assert not list(local.home.glob("artifacts/checkpoint*"))

    new = local.submit(tiny, quantization="none", params=options["params"] | {"best_of": 8})
    assert local.decided(new)["reward_model"].startswith("paddock-trained/reward-v2@")
    replies = [local.chat(new, seed=n, **chat(-n)).json() for n in range(40)]
    chosen = fmean(letter_share(reply["model_output"]) for reply in replies)
    assert chosen > 0.1 + fmean(
        letter_share(c["text"]) for reply in replies for c in reply["candidates"]
    )
    assert (
        local.info(old[0])["reward_model"]
        == local.json("rankers", "--rollback")["default"]
        == "built-in"
    )
    assert local.chat(new).json()["reward_input"]

    local.tear_down(new)
    manifests = local.home.glob("artifacts/*/paddock-manifest.json")
    assert sum('"ranker"' in manifest.read_text() for manifest in manifests) == 2


def test_a_training_that_keeps_dying_fails_and_can_be_resumed(local):
    def store_is_busy():
        raise Unavailable("The store is busy.")

    local.patch.setenv("PADDOCK_REWARD_EPOCHS", "1")
    local.kill_at("before train-reward: fit", times=4)
    failed = local.cli("train-reward", "-", stdin=preference_file(240))
    assert (failed.returncode, "killed" in failed.stderr) == (1, True)
    assert len(local.flow_runs("v1")) == 4

    local.at("before train-reward: store", store_is_busy)
    assert local.json("train-reward", "--resume", 1)["outcome"] == "completed"
    assert len(local.flow_runs("v1")) == 5  # The stage was retried within its run.
    assert local.start_by_hand("train-reward", version=1)["name"] == "Skipped"


def test_the_baseline_is_the_default_ranker_unless_a_setting_names_another(local, real):
    real(ENCODER)
    local.patch.setenv("PADDOCK_REWARD_EPOCHS", "1")
    local.patch.setenv("PADDOCK_DEFAULT_REWARD_REPO", "")
    done = local.cli("train-reward", "-", "--json", stdin=preference_file(240))
    assert json.loads(done.stdout)["report"]["default_name"] == NAME
