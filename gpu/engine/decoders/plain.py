"""The fallback for any transformers model: prefills once, then copies the cache per candidate."""

from typing import Any

import torch
from torch import Tensor
from transformers import Cache

from gpu.engine.decoders.base import Decoder
from gpu.engine.linear import load_packed
from gpu.model.lazy_model import LazyModel


class CopiedCache:
    def __init__(self, cache: Cache, device: torch.device) -> None:
        self.cache = cache
        self._device = device

    def keep(self, rows: list[int]) -> None:
        index: Any = torch.tensor(rows, device=self._device)
        self.cache.reorder_cache(index)


class PlainDecoder(Decoder[CopiedCache]):
    def __init__(self, lazy: LazyModel) -> None:
        self._model = load_packed(lazy)
        self._device = lazy.device

    def prefill(self, prompt: list[int], candidates: int, steps: int) -> tuple[CopiedCache, Tensor]:
        output = self._model(torch.tensor([prompt], device=self._device), use_cache=True)
        state = CopiedCache(output.cache, self._device)
        state.keep([0] * candidates)
        return state, output.logits[0, -1]

    def step(self, states: list[CopiedCache], tokens: list[list[int]]) -> Tensor:
        logits = []
        for state, request in zip(states, tokens, strict=True):
            column = torch.tensor(request, device=self._device)[:, None]
            logits.append(self._model(column, cache=state.cache, use_cache=True).logits[:, -1])
        return torch.cat(logits)
