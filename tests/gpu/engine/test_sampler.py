import math

import pytest
import torch
from transformers import (
    LogitsProcessorList,
    MinPLogitsWarper,
    RepetitionPenaltyLogitsProcessor,
    SequenceBiasLogitsProcessor,
    TemperatureLogitsWarper,
    TopPLogitsWarper,
)

from domain.chat.params import GenerationParams
from gpu.device import device
from gpu.engine.sampler import Sampler, log_probabilities

LOGITS = torch.tensor([[0.1, 0.4, 0.2, 0.3]]).log().to(device())
HALVE = math.log(2)
XTC = {"xtc_probability": 1}


def sampler(params, prompt=(), seed=0, endings=()):
    return Sampler(GenerationParams(**params), list(prompt), seed, str, endings)


def nothing(rows):
    return torch.empty(rows, 0, dtype=torch.long)


def by_token(sampler, logits, generated):
    probabilities, tokens = sampler.distribution(logits, generated)
    return torch.zeros_like(logits).scatter(1, tokens, probabilities).cpu()


def shares(sampler):
    drawn = sampler.sample(LOGITS.expand(20_000, -1), nothing(20_000))
    return (drawn.bincount(minlength=4) / 20_000).tolist()


@pytest.mark.parametrize(
    ("params", "generated", "weights"),
    [
        ({}, [], [1, 4, 2, 3]),
        ({"temperature": 0}, [], [0, 1, 0, 0]),
        ({"temperature": 0.5}, [], [1, 16, 4, 9]),
        ({"top_k": 2}, [], [0, 4, 0, 3]),
        ({"min_p": 0.45}, [], [0, 4, 2, 3]),
        ({"min_p": 1}, [], [0, 1, 0, 0]),
        ({"top_p": 0.65}, [], [0, 4, 0, 3]),
        ({"top_p": 1e-9}, [], [0, 1, 0, 0]),
        ({"presence_penalty": HALVE}, [1, 1], [1, 2, 2, 3]),
        ({"frequency_penalty": HALVE}, [1, 1], [1, 1, 2, 3]),
        ({"top_k": 0}, [], [1, 4, 2, 3]),
        ({"top_k": -1, "top_p": 0.65}, [], [0, 4, 0, 3]),
        ({"logit_bias": {0: 2 * HALVE, 3: -100}}, [], [4, 4, 2, 0]),
        ({"repetition_penalty": 2}, [1, 1], [1, 1.6, 2, 3]),  # 0.4 is squared, and only once.
        ({"dry_multiplier": HALVE}, [1, 2, 3, 1, 2], [1, 4, 2, 1.5]),
        (XTC | {"xtc_threshold": 0.15}, [], [1, 0, 2, 0]),
        (XTC | {"xtc_threshold": 0.25, "top_k": 0}, [], [1, 0, 2, 3]),
        (XTC | {"xtc_threshold": 0.35}, [], [1, 4, 2, 3]),  # Only one token reaches it.
        (XTC | {"xtc_threshold": 0, "min_p": 0.45}, [], [0, 0, 1, 0]),
        # The order: logit_bias, penalties, temperature, min_p, top_k, top_p, XTC.
        ({"temperature": 0.5, "presence_penalty": HALVE}, [1], [1, 4, 4, 9]),
        ({"temperature": 0.5, "min_p": 0.45}, [], [0, 16, 0, 9]),
        ({"top_k": 2, "top_p": 0.5}, [], [0, 1, 0, 0]),
        ({"temperature": 0, "presence_penalty": HALVE}, [1], [0, 0, 0, 1]),
        ({"logit_bias": {1: HALVE}, "repetition_penalty": 2}, [1], [1, 6.4, 2, 3]),
        ({"repetition_penalty": 2, "presence_penalty": HALVE}, [1], [1, 0.8, 2, 3]),
        (XTC | {"xtc_threshold": 0.35, "top_p": 0.65}, [], [0, 0, 0, 1]),
    ],
)
def test_each_parameter_shapes_the_distribution(params, generated, weights):
    [actual] = by_token(sampler(params), LOGITS, torch.tensor([generated], dtype=torch.long))
    assert actual.tolist() == pytest.approx([w / sum(weights) for w in weights], abs=1e-6)


@pytest.mark.parametrize(
    ("params", "processors"),
    [
        ({}, []),
        ({"repetition_penalty": 1.3}, [RepetitionPenaltyLogitsProcessor(1.3)]),
        ({"repetition_penalty": 0.8}, [RepetitionPenaltyLogitsProcessor(0.8)]),
        (
            {"logit_bias": {5: 20, 131_071: -100}},
            [SequenceBiasLogitsProcessor({(5,): 20.0, (131_071,): -100.0})],
        ),
        ({"top_p": 0.5}, [TopPLogitsWarper(0.5)]),
        (
            {"temperature": 2, "top_p": 0.9},  # Tens of thousands of tokens remain.
            [TemperatureLogitsWarper(2.0), TopPLogitsWarper(0.9)],
        ),
        (
            {"min_p": 1e-4, "temperature": 0.7},
            [TemperatureLogitsWarper(0.7), MinPLogitsWarper(1e-4)],
        ),
        ({"min_p": 0.01, "top_p": 0.9}, [MinPLogitsWarper(0.01), TopPLogitsWarper(0.9)]),
    ],
)
def test_without_top_k_the_distribution_equals_transformers(params, processors):
    logits = 4 * torch.randn(2, 131_072, generator=torch.Generator().manual_seed(0))
    likely = logits.topk(20).indices
    prompt = [*likely[0, :3].tolist(), *likely[1, :3].tolist(), *range(100)]
    generated = likely[:, 2:12]
    history = torch.cat([torch.tensor([prompt, prompt]), generated], dim=1)
    expected = LogitsProcessorList(processors)(history, logits).softmax(1)
    actual = by_token(sampler(params | {"top_k": 0}, prompt), logits.to(device()), generated)
    assert (actual - expected).abs().sum() < 2e-4


@pytest.mark.parametrize("top_k", [40, 0])
@pytest.mark.parametrize(
    ("params", "expected"),
    [
        ({}, [0.1, 0.4, 0.2, 0.3]),
        ({"min_p": 0.6}, [0, 4 / 7, 0, 3 / 7]),
        # In a quarter of the rows the weights are 1, 0, 2, 3.
        (
            {"xtc_probability": 0.25, "xtc_threshold": 0.25},
            [0.075 + 1 / 24, 0.3, 0.15 + 2 / 24, 0.225 + 3 / 24],
        ),
    ],
)
def test_samples_follow_the_distribution_and_the_seed(params, expected, top_k):
    first, again, other = (shares(sampler(params | {"top_k": top_k}, seed=n)) for n in (0, 0, 1))
    assert first == pytest.approx(expected, abs=0.01)
    assert first == again != other


@pytest.mark.parametrize(("ending", "weights"), [(1, [1, 4, 2, 3]), (2, [1, 0, 2, 0])])
def test_xtc_does_nothing_where_it_would_exclude_an_ending(ending, weights):
    logits = torch.cat([LOGITS, LOGITS[:, [1, 0, 2, 3]]])
    xtc = sampler(XTC | {"xtc_threshold": 0.15}, endings=[ending])
    first, second = by_token(xtc, logits, nothing(2)).tolist()
    assert first == pytest.approx([weight / sum(weights) for weight in weights])
    assert second == pytest.approx([0, 1 / 3, 2 / 3, 0])


def test_dry_finds_each_candidates_own_repeat_of_the_prompt():
    dry = sampler({"dry_multiplier": 50, "temperature": 0}, prompt=[0, 2, 1])
    assert dry.sample(LOGITS.expand(2, -1), torch.tensor([[0, 2], [3, 2]])).tolist() == [3, 1]


def test_logits_that_are_not_numbers_are_an_error():
    with pytest.raises(ValueError, match="NaN"):
        sampler({"top_k": 0}).sample(LOGITS * math.nan, nothing(1))


@pytest.mark.parametrize(
    ("params", "recorded"),
    [
        ({}, [[89, 191, 395, 259, 89, 463], [140, 123, 225, 531, 548, 242]]),
        (
            {"temperature": 1.2, "min_p": 0.05, "top_k": 80, "presence_penalty": 0.3},
            [[89, 513, 207, 428, 377, 124], [394, 224, 463, 259, 55, 497]],
        ),
        (
            {"temperature": 0.7, "top_p": 0.9, "frequency_penalty": 0.5},
            [[89, 191, 412, 259, 395, 548], [140, 344, 225, 582, 598, 208]],
        ),
        (
            {"top_k": 5000, "temperature": 3},
            [[341, 122, 38, 4, 461, 425], [396, 545, 514, 485, 104, 2]],
        ),
    ],
)
def test_a_seed_draws_the_tokens_that_release_896af7a_drew(params, recorded):
    logits = 4 * (0.37 * torch.arange(600.0)).sin().expand(2, -1)
    seeded = sampler(params, prompt=[4, 21], seed=7)
    generated = nothing(2)
    for _ in range(6):
        generated = torch.cat([generated, seeded.sample(logits, generated)[:, None]], dim=1)
    assert generated.tolist() == recorded


@pytest.mark.parametrize("top_k", [1, 40, 128, 129])
def test_the_kernels_match_torch_on_a_full_size_vocabulary(top_k):
    logits = 8 * torch.randn(3, 49_153, generator=torch.Generator().manual_seed(0)) - 20
    _, tokens = sampler({"top_k": top_k}).distribution(logits, nothing(3))
    assert tokens.equal(logits.topk(top_k).indices)
    expected = logits.log_softmax(1).gather(1, tokens)[:, -1]
    assert log_probabilities(logits, tokens[:, -1]).allclose(expected, atol=1e-4)
