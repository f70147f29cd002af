"""A KV cache in torch tensors, and attention over it."""

from typing import Self

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from gpu.engine.decoders.kv_cache import PROMPT, KVCache


class SharedCache(KVCache):
    def __init__(self, capacity: int, candidates: int) -> None:
        super().__init__(capacity, candidates)
        self._layers: dict[int, Tensor] = {}  # [keys and values, heads, capacity, head size]
        self._masks: dict[int | None, Tensor] = {}  # by window
        self._masked_entries = self.pending

    @property
    def nbytes(self) -> int:
        return sum(layer.nbytes for layer in self._layers.values())

    def copy_from(self, other: Self, tokens: int) -> None:
        for layer, known in other._layers.items():
            self._store(layer, like=known[0])[:, :, :tokens] = known[:, :, :tokens]

    def attend(
        self,
        layer: int,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        scale: float | None,
        window: int | None = None,
        softcap: float | None = None,
    ) -> Tensor:
        """Fill the pending entries and attend from them. Shapes are [heads, tokens, head size]."""
        heads, _, size = key.shape
        store = self._store(layer, like=key)
        store[0, :, self.pending] = key
        store[1, :, self.pending] = value
        keys, values = store[:, None, :, : self.pending.stop]

        if self.pending.start == 0 and not softcap and (not window or window >= self.pending.stop):
            return scaled_dot_product_attention(
                query[None], keys, values, is_causal=True, scale=scale, enable_gqa=True
            )[0]

        # Query heads that share a key head become rows of one product.
        rows = query.reshape(1, heads, -1, size)
        mask = self._mask(window, len(query) // heads, like=query)
        if softcap:
            scores = rows @ keys.mT * ((scale or size**-0.5) / softcap)
            output: Tensor = (scores.tanh_() * softcap + mask).softmax(-1) @ values
        else:
            output = scaled_dot_product_attention(rows, keys, values, mask, scale=scale)
        return output.reshape(query.shape)

    def _store(self, layer: int, like: Tensor) -> Tensor:
        if layer not in self._layers:
            self._layers[layer] = like.new_empty(2, len(like), len(self.owner), like.shape[2])
        return self._layers[layer]

    def _mask(self, window: int | None, group: int, like: Tensor) -> Tensor:
        if self._masked_entries != self.pending:
            self._masks = {}
            self._masked_entries = self.pending
        if window not in self._masks:
            in_prompt = self.owner[self.pending.start] == PROMPT
            mask = self._prompt_mask(window, like) if in_prompt else self._step_mask(window)
            self._masks[window] = mask.to(like).repeat(group, 1)
        return self._masks[window]

    def _prompt_mask(self, window: int | None, like: Tensor) -> Tensor:
        """It is large and regular, so it is built on the device."""
        start, stop = self.pending.start, self.pending.stop
        visible = like.new_ones(stop - start, stop, dtype=torch.bool).tril_(start)
        if window:
            visible.triu_(start - window + 1)
        return torch.where(visible, 0.0, -torch.inf)

    def _step_mask(self, window: int | None) -> Tensor:
        owner = self.owner[: self.pending.stop]
        position = self.position[: self.pending.stop]
        visible = (owner == PROMPT) | (owner == owner[self.pending, None])
        if window:
            visible &= position[self.pending, None] - position < window
        return torch.where(torch.from_numpy(visible), 0.0, -torch.inf)
