"""Picks each candidate's next token."""

import torch
from torch import Tensor

from domain.chat.params import GenerationParams
from gpu.engine.cpu_kernels.logits import log_sum_exp, top_tokens

GREEDY_BELOW = 1e-5
_MAX_KERNEL_TOP_K = 128  # Above this k, torch.topk is faster than our kernel.


def sample(
    logits: Tensor, generated: Tensor, params: GenerationParams, generator: torch.Generator
) -> Tensor:
    """Sample one token per row of `logits`. `generated` [rows, steps] is for the penalties."""
    probabilities, tokens = distribution(logits, generated, params)
    choice = torch.multinomial(probabilities.cpu(), 1, generator=generator)
    return tokens.cpu().gather(1, choice)[:, 0]


def distribution(
    logits: Tensor, generated: Tensor, params: GenerationParams
) -> tuple[Tensor, Tensor]:
    """Return the probabilities and ids of the top k tokens.

    The order is vLLM's: penalties, temperature, min_p, top_k, top_p. Temperature and min_p keep
    the ranking, so the top k are taken first and the rest works on only k values.
    """
    if generated.numel() and (params.presence_penalty or params.frequency_penalty):
        counts = torch.zeros_like(logits)
        counts.scatter_add_(1, generated, logits.new_ones(generated.shape))
        logits = logits - params.frequency_penalty * counts
        logits = logits - params.presence_penalty * counts.sign()
    if params.temperature < GREEDY_BELOW:
        return logits.new_ones(len(logits), 1), logits.argmax(1, keepdim=True)

    tokens = _top_k(logits, min(params.top_k, logits.shape[1]))
    top = logits.gather(1, tokens)
    relative = ((top - top[:, :1]) / params.temperature).exp()
    relative = relative * (relative >= params.min_p)
    probabilities = relative / relative.sum(1, keepdim=True)
    if params.top_p < 1:
        probabilities[:, 1:] *= probabilities.cumsum(1)[:, :-1] < params.top_p
    return probabilities / probabilities.sum(1, keepdim=True), tokens


def log_probabilities(logits: Tensor, tokens: Tensor) -> Tensor:
    """The log-probability of one token per row, before any sampling parameter is applied."""
    chosen = logits.gather(1, tokens.to(logits.device)[:, None])[:, 0]
    if logits.is_cpu:
        return chosen - torch.from_numpy(log_sum_exp(logits.contiguous().numpy()))
    return chosen - logits.logsumexp(1)


def _top_k(logits: Tensor, count: int) -> Tensor:
    if logits.is_cpu and count <= _MAX_KERNEL_TOP_K:
        return torch.from_numpy(top_tokens(logits.contiguous().numpy(), count))
    return logits.topk(count).indices
