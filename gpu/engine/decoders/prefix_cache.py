"""Recent prompts, so that a chat's next turn reads only what is new."""

from typing import Generic, TypeVar

import numpy as np
from numpy.typing import NDArray

from domain.deployment.artifact import CACHE_TOKENS
from gpu.engine.decoders.kv_cache import Slots

S = TypeVar("S", bound=Slots)

MAX_PROMPTS = 256  # Each is compared with every new prompt.


class PrefixCache(Generic[S]):
    """Keeps the caches of past requests, whose prompt slots never change, up to a size."""

    def __init__(self, max_bytes: int) -> None:
        self._max_bytes = max_bytes
        self._entries: list[tuple[NDArray[np.int64], S]] = []  # oldest first

    @property
    def nbytes(self) -> int:
        return sum(cache.nbytes for _, cache in self._entries)

    @property
    def _tokens(self) -> int:
        return sum(len(cache.owner) for _, cache in self._entries)

    def restore(self, prompt: list[int], cache: S) -> int:
        """Fill `cache` with the longest known start of the prompt, and give its length."""
        wanted = np.array(prompt[:-1])  # The last token must run, for its logits.
        matches = ((_common(wanted, tokens), known) for tokens, known in self._entries)
        length, source = max(matches, key=lambda match: match[0], default=(0, cache))
        if length:
            cache.open_prompt(length)
            cache.copy_from(source, length)
        return length

    def remember(self, prompt: list[int], cache: S) -> None:
        if cache.nbytes > self._max_bytes:
            return
        new = np.array(prompt)
        kept = [entry for entry in self._entries if _common(new, entry[0]) < len(entry[0])]
        self._entries = [*kept, (new, cache)][-MAX_PROMPTS:]
        while self.nbytes > self._max_bytes or self._tokens > CACHE_TOKENS:
            del self._entries[0]


def _common(one: NDArray[np.int64], other: NDArray[np.int64]) -> int:
    length = min(len(one), len(other))
    different = np.flatnonzero(one[:length] != other[:length])
    return int(different[0]) if len(different) else length
