"""Any architecture that transformers runs: one prefill, but a copy of it for each candidate."""

from typing import Any

import torch
from torch import Tensor
from transformers import Cache

from gpu.engine.decoders.base import Decoder
from gpu.engine.linear import load_packed
from gpu.model.lazy_model import HollowModel


class CopiedCache:
    def __init__(self, cache: Cache, device: torch.device) -> None:
        self.cache, self._device = cache, device

    def keep(self, rows: list[int]) -> None:
        index: Any = torch.tensor(rows, device=self._device)
        self.cache.reorder_cache(index)


class PlainDecoder(Decoder[CopiedCache]):
    def __init__(self, hollow: HollowModel) -> None:
        self._model, self._device = load_packed(hollow), hollow.device

    def prefill(self, prompt: list[int], candidates: int, steps: int) -> tuple[CopiedCache, Tensor]:
        output = self._model(torch.tensor([prompt], device=self._device), use_cache=True)
        memory = CopiedCache(output.cache, self._device)
        memory.keep([0] * candidates)
        return memory, output.logits[0, -1]

    def step(self, memories: list[CopiedCache], tokens: list[list[int]]) -> Tensor:
        logits = []
        for memory, request in zip(memories, tokens, strict=True):
            column = torch.tensor(request, device=self._device)[:, None]
            logits.append(self._model(column, cache=memory.cache, use_cache=True).logits[:, -1])
        return torch.cat(logits)
