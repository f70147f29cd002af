"""What the engine asks of a model: logits for many candidates of many requests at once."""

from abc import ABC, abstractmethod
from typing import Generic, Protocol, TypeVar

import torch
from torch import Tensor

from gpu.device import total_memory
from gpu.engine.decoders.prefix_cache import PrefixCache, S

PREFIX_CACHE_SHARE = 0.05  # of the device's memory


class Memory(Protocol):
    """What a decoder remembers of one request."""

    def keep(self, rows: list[int]) -> None:
        """Go on with these of the live candidates only."""


M = TypeVar("M", bound=Memory)


class Decoder(ABC, Generic[M]):
    @abstractmethod
    def prefill(self, prompt: list[int], candidates: int, steps: int) -> tuple[M, Tensor]:
        """Read the prompt once. Gives the logits [vocabulary] of every candidate's first token."""

    @abstractmethod
    def step(self, memories: list[M], tokens: list[list[int]]) -> Tensor:
        """Feed each live candidate a token. Gives logits [candidates of all, vocabulary]."""


class SlotDecoder(Decoder[S]):
    """A decoder that stores a prompt once, and reuses the start of earlier ones."""

    def __init__(self, device: torch.device) -> None:
        self.prefixes: PrefixCache[S] = PrefixCache(int(PREFIX_CACHE_SHARE * total_memory(device)))

    def prefill(self, prompt: list[int], candidates: int, steps: int) -> tuple[S, Tensor]:
        cache = self._new_cache(len(prompt) + candidates * steps, candidates)
        logits = self._read(cache, prompt[self.prefixes.restore(prompt, cache) :])
        self.prefixes.remember(prompt, cache)
        return cache, logits

    def step(self, memories: list[S], tokens: list[list[int]]) -> Tensor:
        for cache in memories:
            cache.open_step()
        return self._run(memories, [token for request in tokens for token in request])

    @abstractmethod
    def _new_cache(self, capacity: int, candidates: int) -> S: ...

    @abstractmethod
    def _read(self, cache: S, tokens: list[int]) -> Tensor:
        """Add these to the prompt. Gives the logits after the last."""

    @abstractmethod
    def _run(self, caches: list[S], tokens: list[int]) -> Tensor:
        """Fill the open slots of all caches. Gives the logits after each token."""
