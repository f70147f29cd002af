"""The decoder interface: prefill a prompt, then decode all requests' candidates in one batch."""

from abc import ABC, abstractmethod
from typing import Generic, Protocol, TypeVar

import torch
from torch import Tensor

from gpu.device import total_memory
from gpu.engine.decoders.prefix_cache import CacheT, PrefixCache

PREFIX_CACHE_SHARE = 0.05  # of the device's memory


class DecoderState(Protocol):
    """A decoder's state for one request."""

    def keep(self, rows: list[int]) -> None:
        """Keep only these rows of the running candidates."""


StateT = TypeVar("StateT", bound=DecoderState)


class Decoder(ABC, Generic[StateT]):
    @abstractmethod
    def prefill(self, prompt: list[int], candidates: int, steps: int) -> tuple[StateT, Tensor]:
        """Run the prompt once. Return the state, and the first token's logits [vocabulary]."""

    @abstractmethod
    def step(self, states: list[StateT], tokens: list[list[int]]) -> Tensor:
        """Feed each running candidate one token. Return logits [all candidates, vocabulary]."""


class PrefixCachingDecoder(Decoder[CacheT]):
    """Stores each prompt once for all its candidates, and reuses prefixes of earlier prompts."""

    def __init__(self, device: torch.device) -> None:
        max_bytes = int(PREFIX_CACHE_SHARE * total_memory(device))
        self.prefix_cache: PrefixCache[CacheT] = PrefixCache(max_bytes)

    def prefill(self, prompt: list[int], candidates: int, steps: int) -> tuple[CacheT, Tensor]:
        cache = self._new_cache(len(prompt) + candidates * steps, candidates)
        cached = self.prefix_cache.restore(prompt, cache)
        logits = self._prefill(cache, prompt[cached:])
        self.prefix_cache.add(prompt, cache)
        return cache, logits

    def step(self, states: list[CacheT], tokens: list[list[int]]) -> Tensor:
        for cache in states:
            cache.append_step()
        return self._decode(states, [token for request in tokens for token in request])

    @abstractmethod
    def _new_cache(self, capacity: int, candidates: int) -> CacheT: ...

    @abstractmethod
    def _prefill(self, cache: CacheT, tokens: list[int]) -> Tensor:
        """Append prompt tokens to the cache. Return the logits after the last one."""

    @abstractmethod
    def _decode(self, caches: list[CacheT], tokens: list[int]) -> Tensor:
        """Fill every cache's pending entries. Return the logits after each token."""
