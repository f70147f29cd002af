"""Picks each candidate's next token."""

import math
from collections.abc import Callable, Collection

import numpy as np
import torch
from torch import Tensor

from domain.chat.params import GREEDY_BELOW, GenerationParams
from gpu.engine.cpu_kernels.logits import log_sum_exp, top_tokens
from gpu.engine.dry import dry_penalties

_MAX_KERNEL_TOP_K = 128  # Above this k, torch.topk is faster than our kernel.
_MIN_LOG_PROBABILITY = -60  # never drawn, and far from the denormal numbers, which are slow


class Sampler:
    """One request's sampler. Its methods take logits [rows, vocabulary] on any device, and the
    tokens generated so far [rows, steps] on the CPU.

    The order is vLLM's, with DRY and XTC added: logit_bias, penalties, DRY, temperature, min_p,
    top_k, top_p, XTC.
    """

    def __init__(
        self,
        params: GenerationParams,
        prompt: list[int],
        seed: int,
        text_of: Callable[[int], str],
        endings: Collection[int],
    ) -> None:
        """`endings` are the tokens that end a line or a reply, which XTC must not exclude."""
        self._params = params
        self._prompt = np.array(prompt, np.int64)
        self._prompt_tokens = torch.from_numpy(np.unique(self._prompt))
        self._generator = torch.Generator().manual_seed(seed)
        self._text_of = text_of
        self._endings = torch.tensor(list(endings), dtype=torch.long)

    def sample(self, logits: Tensor, generated: Tensor) -> Tensor:
        """Return one token per row, on the CPU."""
        probabilities, tokens = self.distribution(logits, generated)
        if self._params.top_k > 0:
            choice = torch.multinomial(probabilities.cpu(), 1, generator=self._generator)
        else:  # `multinomial` would draw a random number for every token of the vocabulary.
            cumulative = probabilities.cumsum(1, dtype=torch.float64)
            if cumulative[:, -1].isnan().any():
                raise ValueError("the logits contain NaN")
            point = self._uniform(like=cumulative) * cumulative[:, -1:]
            choice = torch.searchsorted(cumulative, point, right=True)
        return tokens.gather(1, choice.to(tokens.device))[:, 0].cpu()

    def distribution(self, logits: Tensor, generated: Tensor) -> tuple[Tensor, Tensor]:
        """Return the probabilities and ids of the tokens that may be drawn."""
        params = self._params
        logits = self._adjust(logits, generated)
        if params.temperature < GREEDY_BELOW:
            return logits.new_ones(len(logits), 1), logits.argmax(1, keepdim=True)
        if params.top_k > 0 or params.min_p:
            # Temperature and min_p keep the ranking, so they can work on only the top values.
            count = params.top_k if params.top_k > 0 else _count_within_min_p(logits, params)
            tokens = _top_k(logits, count)
            probabilities = _probabilities(logits.gather(1, tokens), params)
        else:
            probabilities, tokens = _nucleus(_probabilities(logits, params), params.top_p)
        if params.top_p < 1:
            probabilities[:, 1:] *= probabilities.cumsum(1)[:, :-1] < params.top_p
        if params.xtc_probability:
            probabilities = self._exclude_top_choices(_normalize(probabilities), tokens)
        return _normalize(probabilities), tokens

    def _adjust(self, logits: Tensor, generated: Tensor) -> Tensor:
        params = self._params
        if params.logit_bias:
            tokens = torch.tensor(list(params.logit_bias), device=logits.device)
            bias = logits.new_tensor(list(params.logit_bias.values()))
            logits = logits.index_add(1, tokens, bias.expand(len(logits), -1))
        if (penalty := params.repetition_penalty) != 1:
            prompt = self._prompt_tokens.expand(len(logits), -1)
            seen = torch.cat([prompt, generated], dim=1).to(logits.device)
            old = logits.gather(1, seen)
            logits = logits.scatter(1, seen, torch.where(old < 0, old * penalty, old / penalty))
        if generated.numel() and (params.presence_penalty or params.frequency_penalty):
            counts = torch.zeros_like(logits)
            counts.scatter_add_(1, generated.to(logits.device), logits.new_ones(generated.shape))
            logits = logits - params.frequency_penalty * counts
            logits = logits - params.presence_penalty * counts.sign()
        if params.dry_multiplier:
            logits = logits.clone()
            for row, reply in zip(logits, generated.numpy(), strict=True):
                context = np.concatenate([self._prompt, reply])
                if penalties := dry_penalties(context, params, self._text_of):
                    row[list(penalties)] -= row.new_tensor(list(penalties.values()))
        return logits

    def _exclude_top_choices(self, probabilities: Tensor, tokens: Tensor) -> Tensor:
        """XTC: of the tokens that reach the threshold, keep only the least likely."""
        top = (probabilities >= self._params.xtc_threshold) & (probabilities > 0)
        least_likely = probabilities.where(top, torch.inf).argmin(1, keepdim=True)
        excluded = top.scatter(1, least_likely, False)
        rows, columns = excluded.nonzero(as_tuple=True)
        is_ending = torch.isin(tokens[rows, columns], self._endings.to(tokens.device))
        applies = self._uniform(like=probabilities) < self._params.xtc_probability
        applies[rows[is_ending]] = False
        return probabilities.masked_fill(excluded & applies, 0)

    def _uniform(self, like: Tensor) -> Tensor:
        """A number in [0, 1) for each row. It is drawn on the CPU, where the seed applies."""
        return torch.rand(len(like), 1, generator=self._generator).to(like.device)


def log_probabilities(logits: Tensor, tokens: Tensor) -> Tensor:
    """The log-probability of one token per row, before any sampling parameter is applied."""
    chosen = logits.gather(1, tokens.to(logits.device)[:, None])[:, 0]
    if logits.is_cpu:
        return chosen - torch.from_numpy(log_sum_exp(logits.contiguous().numpy()))
    return chosen - logits.logsumexp(1)


def _probabilities(logits: Tensor, params: GenerationParams) -> Tensor:
    relative = (logits - logits.amax(1, keepdim=True)).div_(params.temperature)
    relative.clamp_(min=_MIN_LOG_PROBABILITY).exp_()
    if params.min_p:
        relative *= relative >= params.min_p
    return _normalize(relative)


def _count_within_min_p(logits: Tensor, params: GenerationParams) -> int:
    lowest = logits.amax(1, keepdim=True) + params.temperature * math.log(params.min_p)
    return max(1, int((logits >= lowest).count_nonzero(1).max()))


def _normalize(weights: Tensor) -> Tensor:
    return weights.div_(weights.sum(1, keepdim=True))


def _nucleus(probabilities: Tensor, top_p: float) -> tuple[Tensor, Tensor]:
    """Enough tokens to hold `top_p`, likeliest first. If it is 1, all of them, unsorted."""
    size = probabilities.shape[1]
    if top_p == 1:
        return probabilities, torch.arange(size, device=probabilities.device).expand_as(
            probabilities
        )
    count = _MAX_KERNEL_TOP_K
    while True:  # Sorting the whole vocabulary is slow, and rarely needed.
        tokens = _top_k(probabilities, count)
        top = probabilities.gather(1, tokens)
        if count >= size or top.sum(1).min() >= top_p:
            return top, tokens
        count *= 12


def _top_k(scores: Tensor, count: int) -> Tensor:
    count = min(count, scores.shape[1])
    if scores.is_cpu and count <= _MAX_KERNEL_TOP_K:
        return torch.from_numpy(top_tokens(scores.contiguous().numpy(), count))
    return scores.topk(count).indices
