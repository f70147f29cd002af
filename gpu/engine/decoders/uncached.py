"""For models without a standard cache: each step runs each candidate's whole text again."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from domain.deployment.gpu_memory import WeightLayout
from gpu.engine.decoders.base import Decoder
from gpu.engine.linear import load_model
from gpu.model.lazy_model import LazyModel

# These keep no state, or one that cannot be copied for each candidate.
UNCACHED_TYPES = frozenset(
    {"minimax", "openai-gpt", "recurrent_gemma", "reformer", "rwkv", "xlstm"}
)


@dataclass
class Texts:
    tokens: list[list[int]]  # each candidate's prompt and reply

    def keep(self, rows: list[int]) -> None:
        self.tokens = [self.tokens[row] for row in rows]


class UncachedDecoder(Decoder[Texts]):
    def __init__(self, lazy: LazyModel, layout: WeightLayout | None) -> None:
        self._model = load_model(lazy, layout)
        self._device = lazy.device

    def prefill_in_chunks(
        self, prompt: list[int], candidates: int, steps: int
    ) -> Iterator[tuple[Texts, Tensor]]:
        yield Texts([prompt] * candidates), self._next_logits(prompt)

    def step(self, states: list[Texts], tokens: list[list[int]]) -> Tensor:
        for state, request in zip(states, tokens, strict=True):
            state.tokens = [[*text, new] for text, new in zip(state.tokens, request, strict=True)]
        return torch.stack([self._next_logits(text) for state in states for text in state.tokens])

    def _next_logits(self, text: list[int]) -> Tensor:
        tokens = torch.tensor([text], device=self._device)
        logits: Tensor = self._model(tokens, use_cache=False, logits_to_keep=1).logits
        return logits[0, -1]
