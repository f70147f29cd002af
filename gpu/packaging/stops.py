"""Where a packaged model's reply ends."""

from collections.abc import Sequence
from typing import NamedTuple

from gpu.model.tokenizer import Tokenizer


class Stops(NamedTuple):
    tokens: set[int]
    strings: list[str]


def as_stops(words: Sequence[str], tokenizer: Tokenizer) -> Stops:
    """Tokens wherever they are exact, since `generate` fails on stop strings without a tokenizer.

    A reply holds a one-byte word, such as a line break, as soon as one of its tokens does.
    """
    control = [word for word in words if tokenizer.is_control(word)]
    tokens = {tokenizer.encode(tokenizer.protect(word))[-1] for word in control}
    # Not a space, which some tokenizers drop from a token that is decoded alone.
    characters = {word for word in words if len(word.encode()) == 1} - {" "}
    if characters:
        vocabulary = range(tokenizer.size)
        tokens.update(t for t in vocabulary if not characters.isdisjoint(tokenizer.decode([t])))
    strings = [word for word in words if word not in control and characters.isdisjoint(word)]
    return Stops(tokens, strings)
