"""Picks each candidate's next token."""

import torch
from torch import Tensor

from domain.chat.params import GenerationParams
from gpu.engine.cpu_kernels.logits import log_sum_exp, top_tokens

GREEDY_BELOW = 1e-5
_FEW = 128  # Past this many top tokens, torch finds them faster than our kernel.


def sample(
    logits: Tensor, generated: Tensor, params: GenerationParams, generator: torch.Generator
) -> Tensor:
    """One token for each row of `logits`, given the tokens [rows, steps] that the row has made."""
    chances, tokens = distribution(logits, generated, params)
    choice = torch.multinomial(chances.cpu(), 1, generator=generator)
    return tokens.cpu().gather(1, choice)[:, 0]


def distribution(
    logits: Tensor, generated: Tensor, params: GenerationParams
) -> tuple[Tensor, Tensor]:
    """The chances of the top tokens, and those tokens.

    The order is vLLM's: penalties, temperature, min_p, top_k, top_p. Temperature and min_p keep
    the ranking, so the top k can be taken before them, and all else works on k numbers.
    """
    if generated.numel() and (params.presence_penalty or params.frequency_penalty):
        counts = torch.zeros_like(logits).scatter_add_(
            1, generated, logits.new_ones(generated.shape)
        )
        logits = (
            logits - params.frequency_penalty * counts - params.presence_penalty * counts.sign()
        )
    if params.temperature < GREEDY_BELOW:
        return logits.new_ones(len(logits), 1), logits.argmax(1, keepdim=True)

    tokens = _top(logits, min(params.top_k, logits.shape[1]))
    top = logits.gather(1, tokens)
    relative = ((top - top[:, :1]) / params.temperature).exp()
    relative = relative * (relative >= params.min_p)
    chances = relative / relative.sum(1, keepdim=True)
    if params.top_p < 1:
        chances[:, 1:] *= chances.cumsum(1)[:, :-1] < params.top_p
    return chances / chances.sum(1, keepdim=True), tokens


def log_probabilities(logits: Tensor, tokens: Tensor) -> Tensor:
    """Of one token a row, as the model itself sees it."""
    chosen = logits.gather(1, tokens.to(logits.device)[:, None])[:, 0]
    if logits.is_cpu:
        return chosen - torch.from_numpy(log_sum_exp(logits.contiguous().numpy()))
    return chosen - logits.logsumexp(1)


def _top(logits: Tensor, count: int) -> Tensor:
    if logits.is_cpu and count <= _FEW:
        return torch.from_numpy(top_tokens(logits.contiguous().numpy(), count))
    return logits.topk(count).indices
