"""The keys and values of one request, with its prompt stored once for all candidates."""

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

_PROMPT = -1


class SharedCache:
    """One append-only run of slots: the prompt, then a slot a step for each live candidate.

    A slot knows its owner and its position, and a mask shows each query the prompt and its own
    slots. So all candidates meet the prompt in one matrix product, and a finished candidate is
    dropped by no longer appending for it.
    """

    def __init__(self, capacity: int, candidates: int, device: torch.device) -> None:
        self._layers: dict[int, Tensor] = {}  # [keys and values, heads, capacity, head size]
        self._owner = torch.empty(capacity, dtype=torch.long, device=device)
        self._position = torch.empty_like(self._owner)
        self._live = torch.arange(candidates, device=device)
        self._new = slice(0, 0)
        self._next_position = 0
        self._masks: dict[int | None, Tensor] = {}

    def keep(self, rows: list[int]) -> None:
        self._live = self._live[rows]

    def open_prompt(self, tokens: int) -> Tensor:
        """Make slots for the prompt's tokens, and give their positions."""
        first = self._next_position
        self._next_position += tokens
        return self._open(tokens, _PROMPT, torch.arange(first, first + tokens))

    def open_step(self) -> Tensor:
        """Make a slot for each live candidate's next token, and give their positions."""
        self._next_position += 1
        return self._open(len(self._live), self._live, self._next_position - 1)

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
        """Fill the open slots and attend from them. All are [heads, tokens, head size]."""
        heads, _, size = key.shape
        if layer not in self._layers:
            self._layers[layer] = key.new_empty(2, heads, len(self._owner), size)
        store = self._layers[layer]
        store[0, :, self._new], store[1, :, self._new] = key, value
        keys, values = store[:, None, :, : self._new.stop]

        if self._new.start == 0 and not softcap and (not window or window >= self._new.stop):
            return scaled_dot_product_attention(
                query[None], keys, values, is_causal=True, scale=scale, enable_gqa=True
            )[0]

        # Query heads that share a key head become rows of one product.
        rows = query.reshape(1, heads, -1, size)
        if window not in self._masks:
            self._masks[window] = self._mask(window, query.dtype).repeat(len(query) // heads, 1)
        mask = self._masks[window]
        if softcap:
            scores = rows @ keys.mT * ((scale or size**-0.5) / softcap)
            output: Tensor = (scores.tanh_() * softcap + mask).softmax(-1) @ values
        else:
            output = scaled_dot_product_attention(rows, keys, values, mask, scale=scale)
        return output.reshape(query.shape)

    def _open(self, count: int, owner: Tensor | int, position: Tensor | int) -> Tensor:
        self._new = slice(self._new.stop, self._new.stop + count)
        self._owner[self._new], self._position[self._new] = owner, position
        self._masks.clear()
        return self._position[self._new]

    def _mask(self, window: int | None, dtype: torch.dtype) -> Tensor:
        owner = self._owner[: self._new.stop]
        age = self._position[self._new, None] - self._position[: self._new.stop]
        visible = ((owner == _PROMPT) | (owner == self._owner[self._new, None])) & (age >= 0)
        if window:
            visible &= age < window
        return torch.where(visible, 0.0, -torch.inf).to(dtype)
