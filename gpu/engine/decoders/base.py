"""The decoder interface: prefill a prompt, then decode all requests' candidates in one batch."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Generic, Protocol, TypeVar

import torch
from torch import Tensor

from domain.deployment.gpu_memory import PREFIX_CACHE_SHARE
from gpu.device import total_memory
from gpu.engine.decoders.prefix_cache import CacheT, PrefixCache

MAX_SINGLE_PASS = 4096  # tokens; a longer prompt is prefilled in chunks
CHUNK_TOKENS = 512


class DecoderState(Protocol):
    """A decoder's state for one request."""

    def keep(self, rows: list[int]) -> None:
        """Keep only these rows of the running candidates."""


StateT = TypeVar("StateT", bound=DecoderState)


class Decoder(ABC, Generic[StateT]):
    @abstractmethod
    def prefill_in_chunks(
        self, prompt: list[int], candidates: int, steps: int
    ) -> Iterator[tuple[StateT, Tensor] | None]:
        """Like `prefill`, but yield None between chunks, so that other requests can run.

        Chunks also bound the attention masks and activations of a long prompt.
        """

    def prefill(self, prompt: list[int], candidates: int, steps: int) -> tuple[StateT, Tensor]:
        """Run the prompt once. Return the state, and the first token's logits [vocabulary]."""
        return next(filter(None, self.prefill_in_chunks(prompt, candidates, steps)))

    @abstractmethod
    def step(self, states: list[StateT], tokens: list[list[int]]) -> Tensor:
        """Feed each running candidate one token. Return logits [all candidates, vocabulary]."""

    def copied_bytes(self, prompt_tokens: int) -> int:
        """How much of a prompt's cache each candidate needs its own copy of."""
        return 0


class PrefixCachingDecoder(Decoder[CacheT]):
    """Stores each prompt once for all its candidates, and reuses prefixes of earlier prompts."""

    def __init__(self, device: torch.device) -> None:
        max_bytes = int(PREFIX_CACHE_SHARE * total_memory(device))
        self.prefix_cache: PrefixCache[CacheT] = PrefixCache(max_bytes)

    def prefill(self, prompt: list[int], candidates: int, steps: int) -> tuple[CacheT, Tensor]:
        cache = self._restore(prompt, candidates, steps)
        return self._finish_prefill(cache, prompt)

    def prefill_in_chunks(
        self, prompt: list[int], candidates: int, steps: int
    ) -> Iterator[tuple[CacheT, Tensor] | None]:
        if len(prompt) <= MAX_SINGLE_PASS:
            yield self.prefill(prompt, candidates, steps)
            return
        cache = self._restore(prompt, candidates, steps)
        while (done := cache.pending.stop) + CHUNK_TOKENS < len(prompt):
            self._prefill(cache, prompt[done : done + CHUNK_TOKENS])
            yield None
        yield self._finish_prefill(cache, prompt)

    def step(self, states: list[CacheT], tokens: list[list[int]]) -> Tensor:
        for cache in states:
            cache.append_step()
        return self._decode(states, [token for request in tokens for token in request])

    def _restore(self, prompt: list[int], candidates: int, steps: int) -> CacheT:
        """A new cache that holds as much of the prompt as an earlier request has computed."""
        cache = self._new_cache(len(prompt) + candidates * steps, candidates)
        self.prefix_cache.restore(prompt, cache)
        return cache

    def _finish_prefill(self, cache: CacheT, prompt: list[int]) -> tuple[CacheT, Tensor]:
        logits = self._prefill(cache, prompt[cache.pending.stop :])
        self.prefix_cache.add(prompt, cache)
        return cache, logits

    @abstractmethod
    def _new_cache(self, capacity: int, candidates: int) -> CacheT: ...

    @abstractmethod
    def _prefill(self, cache: CacheT, tokens: list[int]) -> Tensor:
        """Append prompt tokens to the cache. Return the logits after the last one."""

    @abstractmethod
    def _decode(self, caches: list[CacheT], tokens: list[int]) -> Tensor:
        """Fill every cache's pending entries. Return the logits after each token."""
