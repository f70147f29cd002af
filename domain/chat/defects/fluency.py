"""The rules that read a language model's view of a reply."""

from typing import NamedTuple

MIN_TOKENS = 5
MAX_LOSS = 6.0


class Fluency(NamedTuple):
    tokens: int
    loss: float  # nats, in all
    ending: float  # the log-odds that a sentence ends where the text does


def is_incoherent(fluency: Fluency) -> bool:
    return fluency.tokens >= MIN_TOKENS and fluency.loss > MAX_LOSS * fluency.tokens + 5
