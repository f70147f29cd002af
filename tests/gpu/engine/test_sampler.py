import math

import pytest
import torch

from domain.chat.params import GenerationParams
from gpu.engine.sampler import distribution, log_probabilities, sample

LOGITS = torch.tensor([[0.1, 0.4, 0.2, 0.3]]).log()
HALVE = math.log(2)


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
        # The order: penalties, then temperature, then min_p, then top_k, then top_p.
        ({"temperature": 0.5, "presence_penalty": HALVE}, [1], [1, 4, 4, 9]),
        ({"temperature": 0.5, "min_p": 0.45}, [], [0, 16, 0, 9]),
        ({"top_k": 2, "top_p": 0.5}, [], [0, 1, 0, 0]),
        ({"temperature": 0, "presence_penalty": HALVE}, [1], [0, 0, 0, 1]),
    ],
)
def test_each_parameter_shapes_the_distribution(params, generated, weights):
    previous = torch.tensor([generated], dtype=torch.long)
    probabilities, tokens = distribution(LOGITS, previous, GenerationParams(**params))
    by_token = torch.zeros(1, 4).scatter(1, tokens, probabilities)[0]
    assert by_token.tolist() == pytest.approx([w / sum(weights) for w in weights], abs=1e-6)


def test_samples_follow_the_distribution():
    rows = LOGITS.expand(20_000, -1)
    no_history = torch.empty(20_000, 0, dtype=torch.long)
    drawn = sample(rows, no_history, GenerationParams(), torch.Generator().manual_seed(0))
    assert (drawn.bincount() / 20_000).tolist() == pytest.approx([0.1, 0.4, 0.2, 0.3], abs=0.01)


@pytest.mark.parametrize("top_k", [1, 40, 128, 129])
def test_the_kernels_match_torch_on_a_full_size_vocabulary(top_k):
    logits = 8 * torch.randn(3, 49_153, generator=torch.Generator().manual_seed(0)) - 20
    _, tokens = distribution(logits, torch.empty(3, 0), GenerationParams(top_k=top_k))
    assert tokens.equal(logits.topk(top_k).indices)
    expected = logits.log_softmax(1).gather(1, tokens)[:, -1]
    assert log_probabilities(logits, tokens[:, -1]).allclose(expected, atol=1e-4)
