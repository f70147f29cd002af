import pytest
import torch

from domain.chat.conversation import Conversation, ReplicaRequest
from domain.chat.formatter import Formatter
from domain.chat.prompt import render
from domain.chat.replies import fallback_score
from domain.evaluation.preferences import Pair, batches
from gpu.engine.builtin import Engine
from gpu.engine.generation import Order
from gpu.scoring.reward import RewardModel
from gpu.scoring.reward_training import Trainer, likelihoods, rewards

CHAT = Conversation().followed_by("user", "Hello")
PROMPT = render(Formatter(), CHAT)
PAIRS = [Pair.of(f"{n} {PROMPT}", f"yes {n}", f"no {n}") for n in range(48)]


def finish(trainer):
    while trainer.step < trainer.steps:
        trainer.advance()
    return trainer


def test_a_resumed_training_ends_with_the_very_same_weights(tiny, tmp_path):
    steps = batches(PAIRS, epochs=2)
    broken, resumed = Trainer(tiny, steps, 1e-3), Trainer(tiny, steps, 1e-3)
    broken.advance()
    broken.advance()
    broken.save_state(tmp_path)
    resumed.load_state(tmp_path)
    assert resumed.step == 2
    ours, theirs = (finish(each).reward.model.state_dict() for each in (broken, resumed))
    assert all(torch.allclose(ours[name], theirs[name], atol=1e-6) for name in ours)


def test_the_saved_model_ranks_in_a_replica_as_it_did_in_its_test(tiny, tmp_path):
    trainer = finish(Trainer(tiny, batches(PAIRS, epochs=4), 2e-3))
    trainer.save_model(tmp_path)
    tested = rewards(trainer.reward, [Pair.of(PROMPT, "yes 99", "no 99")], print)
    _, served = RewardModel(tmp_path).score(ReplicaRequest(conversation=CHAT), ["yes 99", "no 99"])
    assert served == pytest.approx(list(tested.values()), abs=1e-4)
    assert served[0] > served[1]


def test_the_baseline_is_the_score_that_the_built_in_ranker_goes_by(tiny):
    engine = Engine(tiny)
    prompt, said = engine.tokenizer.encode_prompt(PROMPT), engine.tokenizer.encode(" Good day")
    [own] = engine.submit(
        Order(prompt, ReplicaRequest(conversation=CHAT).params, given=[said])
    ).result()
    engine.close()
    pairs = [Pair.of(PROMPT, "Good day", ""), Pair.of(PROMPT, "Good day.", "a b c d " * 9 + ".")]
    unfinished, empty, finished, looping = likelihoods(tiny, pairs, print).values()
    assert unfinished == pytest.approx(fallback_score("Good day", own.score), abs=0.02)
    assert empty < looping < unfinished < finished
