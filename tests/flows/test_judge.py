"""The `judge` flow with room for several replicas. `test_one_slot.py` covers one slot."""

import threading
from dataclasses import replace

import pytest

from domain.chat.conversation import Conversation
from services.evaluation.judge_work import generation_rounds
from tests.support.checkpoints import save_model
from tests.support.platform import until


@pytest.fixture(scope="module")
def local(in_process, tiny_classifier):
    with in_process(PADDOCK_SLOTS="3", PADDOCK_JUDGE_REPO=str(tiny_classifier)) as running:
        yield running


@pytest.fixture(scope="module")
def pair(local, tiny, tmp_path_factory):
    models = (tiny, save_model(tmp_path_factory.mktemp("other"), seed=7))
    names = [local.submit(model, quantization="none") for model in models]
    assert [local.settled(name)["status"] for name in names] == ["deployed"] * 2
    return names


def start(local, pair, limit):
    request = {"submissions": pair, "limit": limit}
    return local.http.post("/judgings", json=request).raise_for_status().json()["id"]


def ended(local, judging_id):
    def judging():
        return local.http.get(f"/judgings/{judging_id}").json()

    until(lambda: judging()["outcome"] not in ("queued", "running"))
    return judging()


def generations(local, name):
    return local.log(name).count("judge: generate completed")


def test_contestants_that_fit_together_generate_side_by_side(local, pair):
    both_running = threading.Barrier(2, timeout=60)
    local.at("before judge: generate", both_running.wait, times=2)
    assert ended(local, start(local, pair, limit=2))["outcome"] == "completed"


@pytest.mark.parametrize(("slots", "rounds"), [(2, [1, 1]), (3, [2])])
def test_a_round_leaves_a_slot_for_chats(local, pair, slots, rounds):
    context = replace(
        local.context, settings=local.context.settings.model_copy(update={"slots": slots})
    )
    missing = {name: {"key": Conversation()} for name in pair}
    assert [len(batches) for batches in generation_rounds(context, missing)] == rounds


def test_truncated_prompts_are_counted_in_the_log(local, pair):
    turn = [{"sender": "user", "message": "Tell me more."}]
    conversations = [{"chat_history": turn}, {"chat_history": turn * 400}]
    request = {"submissions": pair, "conversations": conversations}
    judging_id = local.http.post("/judgings", json=request).raise_for_status().json()["id"]
    assert ended(local, judging_id)["outcome"] == "completed"
    assert "1 of 2 prompts were truncated" in local.log(pair[0])


def test_a_killed_run_is_restarted_and_generates_no_reply_twice(local, pair):
    before = generations(local, pair[0])
    local.kill_at("before judge: rule")
    judging_id = start(local, pair, limit=4)
    assert ended(local, judging_id)["outcome"] == "completed"
    assert local.flow_runs(judging_id)[0]["state_type"] == "CRASHED"
    assert generations(local, pair[0]) == before + 1


def test_a_run_that_keeps_dying_fails_with_the_reason(local, pair):
    local.kill_at("before judge: rule", times=4)
    judging = ended(local, start(local, pair, limit=4))
    assert (judging["outcome"], "killed" in judging["failure"]["cause"]) == ("failed", True)


def test_a_contestant_that_is_deactivated_meanwhile_is_named(local, pair):
    def deactivate():
        local.http.post(f"/models/{pair[1]}/deactivate").raise_for_status()

    both_running = threading.Barrier(2, action=deactivate, timeout=60)
    local.at("before judge: generate", both_running.wait, times=2)
    judging = ended(local, start(local, pair, limit=6))
    assert judging["failure"]["cause"] == f"{pair[1]} is no longer deployed."
