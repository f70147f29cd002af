import pytest
import torch

from domain.chat.conversation import Conversation, ReplicaRequest
from domain.chat.formatter import Formatter
from domain.chat.prompt import render
from domain.chat.replies import fallback_score
from domain.evaluation.preferences import Pair, batches
from gpu.engine.builtin import Engine
from gpu.engine.generation import GenerationRequest
from gpu.scoring.reward import RewardModel
from gpu.scoring.reward_training import Trainer, likelihoods, rewards

CHAT = Conversation().followed_by("user", "Hello")
PROMPT = render(Formatter(), CHAT)
PAIRS = [Pair.of(f"{n} {PROMPT}", f"yes {n}", f"no {n}") for n in range(48)]


def finish(trainer):
    while trainer.step < trainer.steps:
        trainer.advance()
    return trainer


def test_resumed_training_ends_with_the_same_weights(tiny, tmp_path):
    steps = batches(PAIRS, epochs=2)
    original, resumed = Trainer(tiny, steps, 1e-3), Trainer(tiny, steps, 1e-3)
    original.advance()
    original.advance()
    original.save_state(tmp_path)
    resumed.load_state(tmp_path)
    assert resumed.step == 2
    expected = finish(original).reward.model.state_dict()
    actual = finish(resumed).reward.model.state_dict()
    assert all(torch.allclose(expected[name], actual[name], atol=1e-6) for name in expected)


def test_the_saved_model_ranks_in_a_replica_as_it_did_in_evaluation(tiny, tmp_path):
    trainer = finish(Trainer(tiny, batches(PAIRS, epochs=4), 2e-3))
    trainer.save_model(tmp_path)
    tested = rewards(trainer.reward, [Pair.of(PROMPT, "yes 99", "no 99")], print)
    _, served = RewardModel(tmp_path).score(ReplicaRequest(conversation=CHAT), ["yes 99", "no 99"])
    assert served == pytest.approx(list(tested.values()), abs=1e-4)
    assert served[0] > served[1]


def test_the_baseline_is_the_score_that_the_built_in_ranker_uses(tiny):
    engine = Engine(tiny)
    prompt = engine.tokenizer.encode_prompt(PROMPT)
    reply = engine.tokenizer.encode(" Good day")
    [scored] = engine.submit(
        GenerationRequest(prompt, ReplicaRequest(conversation=CHAT).params, forced=[reply])
    ).result()
    engine.close()
    pairs = [Pair.of(PROMPT, "Good day", ""), Pair.of(PROMPT, "Good day.", "a b c d " * 9 + ".")]
    unfinished, empty, finished, looping = likelihoods(tiny, pairs, print).values()
    assert unfinished == pytest.approx(fallback_score("Good day", scored.score), abs=0.02)
    assert empty < looping < unfinished < finished
