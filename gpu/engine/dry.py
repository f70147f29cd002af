"""DRY ("don't repeat yourself"): penalizes the tokens that would extend a repeated sequence."""

from bisect import bisect_left
from collections.abc import Callable
from itertools import accumulate

import numpy as np
from numpy.typing import NDArray

from domain.chat.params import GenerationParams

Tokens = NDArray[np.int64]

MAX_EXPONENT = 50  # A longer repeat is penalized no further, which bounds the search.
MAX_PENALTY = 1e30  # within float32


def dry_penalties(
    context: Tokens, params: GenerationParams, text_of: Callable[[int], str]
) -> dict[int, float]:
    """What to subtract from the next token's logits, after this prompt and reply."""
    if params.dry_penalty_last_n > 0:
        context = context[-params.dry_penalty_last_n :]
    allowed = params.dry_allowed_length
    breakers = params.dry_sequence_breakers
    recent = context[-(allowed + MAX_EXPONENT) :].tolist()
    longest = _tokens_since_breaker([text_of(token) for token in recent], breakers)
    return {
        token: min(params.dry_multiplier * params.dry_base ** (length - allowed), MAX_PENALTY)
        for token, length in _repeat_lengths(context, allowed, longest).items()
        if not any(breaker in text_of(token) for breaker in breakers)
    }


def _tokens_since_breaker(texts: list[str], breakers: list[str]) -> int:
    """A breaker may lie inside a token, or span several."""
    text = "".join(texts)
    ends = (text.rfind(breaker) + len(breaker) for breaker in breakers if breaker in text)
    starts = list(accumulate(map(len, texts), initial=0))
    return len(texts) - bisect_left(starts, max(ends, default=0))


def _repeat_lengths(context: Tokens, shortest: int, longest: int) -> dict[int, int]:
    """For each token, the longest end of the context that it has followed before."""
    lengths: dict[int, int] = {}
    followers = np.flatnonzero(context[:-1] == context[-1]) + 1  # as positions
    for length in range(1, longest + 1):
        followers = followers[followers >= length]
        followers = followers[context[followers - length] == context[-length]]
        if not len(followers):
            break
        if length >= shortest:
            lengths |= dict.fromkeys(np.unique(context[followers]).tolist(), length)
    return lengths
