"""Turns tokens into next-token logits, for many candidates of many requests at once."""

from pathlib import Path
from typing import Any, Protocol, TypeVar

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, Cache, PreTrainedModel

from gpu.architecture import load_config
from gpu.cache import SharedCache
from gpu.hollow import HollowModel
from gpu.linear import make_linear
from gpu.packing import Quantized

# Architectures whose attention is wholly described by a scale, a window and a soft cap.
SHARING_TYPES = frozenset(
    {
        *("cohere", "gemma", "gemma2", "gemma3_text", "gpt2", "gpt_neox", "granite", "llama"),
        *("mistral", "olmo2", "phi", "phi3", "qwen2", "qwen3", "smollm3", "starcoder2"),
    }
)


class Memory(Protocol):
    """What a decoder remembers of one request."""

    def keep(self, rows: list[int]) -> None:
        """Go on with these of the live candidates only."""


M = TypeVar("M", bound=Memory)


class Decoder(Protocol[M]):
    def prefill(self, prompt: list[int], candidates: int, steps: int) -> tuple[M, Tensor]:
        """Read the prompt once. Gives the logits [vocabulary] of every candidate's first token."""

    def step(self, memories: list[M], tokens: list[list[int]]) -> Tensor:
        """Feed each live candidate a token. Gives logits [candidates of all, vocabulary]."""


def load_decoder(folder: Path, device: torch.device) -> Decoder[Any]:
    if load_config(folder).model_type in SHARING_TYPES:
        return SharingDecoder(folder, device)
    return PlainDecoder(folder, device)


class SharingDecoder:
    """transformers' own model code, with its attention sent to our caches."""

    def __init__(self, folder: Path, device: torch.device) -> None:
        self._model = _load(HollowModel(folder, device, attention="paddock"))
        self._device = device

    def prefill(self, prompt: list[int], candidates: int, steps: int) -> tuple[SharedCache, Tensor]:
        cache = SharedCache(len(prompt) + candidates * steps, candidates, self._device)
        return cache, self._run([cache], [prompt], [cache.open_prompt(len(prompt))], last=1)[0]

    def step(self, memories: list[SharedCache], tokens: list[list[int]]) -> Tensor:
        return self._run(memories, tokens, [cache.open_step() for cache in memories], last=0)

    def _run(
        self, caches: list[SharedCache], tokens: list[list[int]], positions: list[Tensor], last: int
    ) -> Tensor:
        """All tokens form one row, which only attention needs to tell apart."""
        logits: Tensor = self._model(
            torch.tensor([[token for row in tokens for token in row]], device=self._device),
            position_ids=torch.cat(positions)[None],
            use_cache=False,
            logits_to_keep=last,
            requests=(caches, [len(row) for row in tokens]),
        ).logits
        return logits[0]


def _attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: None,
    *,
    requests: tuple[list[SharedCache], list[int]],
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    caches, sizes = requests
    pieces = (states[0].split(sizes, dim=1) for states in (query, key, value))
    outputs = [
        cache.attend(module.layer_idx, q, k, v, scaling, sliding_window, softcap).transpose(0, 1)
        for cache, q, k, v in zip(caches, *pieces, strict=True)
    ]
    return torch.cat(outputs)[None], None


AttentionInterface.register("paddock", _attention)


class CopiedCache:
    def __init__(self, cache: Cache, device: torch.device) -> None:
        self.cache, self._device = cache, device

    def keep(self, rows: list[int]) -> None:
        index: Any = torch.tensor(rows, device=self._device)
        self.cache.reorder_cache(index)


class PlainDecoder:
    """For any other architecture: still one prefill, but a copy of it for each candidate."""

    def __init__(self, folder: Path, device: torch.device) -> None:
        self._model = _load(HollowModel(folder, device))
        self._device = device

    def prefill(self, prompt: list[int], candidates: int, steps: int) -> tuple[CopiedCache, Tensor]:
        output = self._model(torch.tensor([prompt], device=self._device), use_cache=True)
        memory = CopiedCache(output.cache, self._device)
        memory.keep([0] * candidates)
        return memory, output.logits[0, -1]

    def step(self, memories: list[CopiedCache], tokens: list[list[int]]) -> Tensor:
        outputs = (
            self._model(torch.tensor(row, device=self._device)[:, None], cache=memory.cache)
            for memory, row in zip(memories, tokens, strict=True)
        )
        return torch.cat([output.logits[:, -1] for output in outputs])


def _load(hollow: HollowModel) -> PreTrainedModel:
    packed = []
    for name, module in list(hollow.model.named_modules()):
        if isinstance(module, nn.Linear):
            weight = hollow.read(f"{name}.weight")
            if isinstance(weight, Quantized):
                bias = None if module.bias is None else hollow.dense(f"{name}.bias")
                hollow.model.set_submodule(name, make_linear(weight, bias, hollow.device))
                packed.append(name)
    hollow.fill_all_but(packed)
    return hollow.model
