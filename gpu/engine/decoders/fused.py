"""The fast path: `s0` models of the Llama family on a CPU, run wholly by our kernels."""

from dataclasses import dataclass
from typing import Any, Self

import numba
import numpy as np
import torch
from torch import Tensor, nn

from gpu.engine import cpu_kernels
from gpu.engine.cpu_kernels import Floats, Integers
from gpu.engine.cpu_kernels.attention import SPAN, attend
from gpu.engine.cpu_kernels.matmul import Panels, matmul
from gpu.engine.cpu_kernels.rows import gated, rms_norm
from gpu.engine.cpu_kernels.tiles import COLUMNS
from gpu.engine.decoders.base import SlotDecoder
from gpu.engine.decoders.kv_cache import Slots
from gpu.engine.linear import HalfLinear, load_panels
from gpu.model.lazy_model import HollowModel

FUSED_TYPES = ("llama", "mistral", "qwen2", "qwen3")
CHUNK = 256  # prompt tokens a pass, whose activations then stay in the processor's cache


class PanelCache(Slots):
    def __init__(self, capacity: int, candidates: int, layers: int, heads: int, size: int) -> None:
        panels = -(-capacity // COLUMNS)
        super().__init__(panels * COLUMNS, candidates)
        self._store = np.zeros((layers, 2, heads, panels, COLUMNS * size), np.float16)

    @property
    def nbytes(self) -> int:
        return self._store.nbytes

    def copy_from(self, other: Self, tokens: int) -> None:
        panels = -(-tokens // COLUMNS)
        self._store[:, :, :, :panels] = other._store[:, :, :, :panels]

    def spans(self, first_row: int) -> list[tuple[int, ...]]:
        """The open slots, as `cpu_kernels.attention` takes them."""
        start, stop = self.new.start, self.new.stop
        owners, positions = self.owner.ctypes.data, self.position.ctypes.data
        where = (self._store.ctypes.data, len(self.owner), owners, positions)
        return [
            (first_row + slot - start, min(SPAN, stop - slot), slot, *where)
            for slot in range(start, stop, SPAN)
        ]


@dataclass(frozen=True)
class _Layer:
    attention_norm: Floats
    qkv: Panels
    query_key_norms: tuple[Floats, Floats] | None
    window: int
    output: Panels
    mlp_norm: Floats
    gate_up: Panels
    down: Panels


class FusedDecoder(SlotDecoder[PanelCache]):
    @staticmethod
    def fits(hollow: HollowModel) -> bool:
        model: Any = hollow.model
        config = model.config
        if hollow.device.type != "cpu" or config.model_type not in FUSED_TYPES:
            return False
        size, layers = model.model.layers[0].self_attn.head_dim, model.model.layers
        linears = [item for item in layers.named_modules() if isinstance(item[1], nn.Linear)]
        return (
            cpu_kernels.available()
            and config.hidden_act == "silu"
            and size % COLUMNS == 0
            and size == 2 * len(model.model.rotary_emb.inv_freq)
            and all(Panels.fit(linear.out_features, linear.in_features) for _, linear in linears)
            and all(hollow.is_s0(f"model.layers.{name}.weight") for name, _ in linears)
        )

    def __init__(self, hollow: HollowModel) -> None:
        super().__init__(hollow.device)
        model: Any = hollow.model
        self._heads, self._epsilon = model.config.num_key_value_heads, model.config.rms_norm_eps
        self._size = model.model.layers[0].self_attn.head_dim
        self._rotary = model.model.rotary_emb
        self._embedding: Any = hollow.read("model.embed_tokens.weight")
        self._layers = [_load_layer(hollow, index) for index in range(len(model.model.layers))]
        self._norm = hollow.dense("model.norm.weight").numpy()
        self._head = HalfLinear(hollow.dense("lm_head.weight"))

    def _new_cache(self, capacity: int, candidates: int) -> PanelCache:
        return PanelCache(capacity, candidates, len(self._layers), self._heads, self._size)

    def _read(self, cache: PanelCache, tokens: list[int]) -> Tensor:
        for start in range(0, len(tokens), CHUNK):
            chunk = tokens[start : start + CHUNK]
            cache.open_prompt(len(chunk))
            hidden = self._hidden([cache], chunk, last_only=True)
        return self._logits(hidden)[0]

    def _run(self, caches: list[PanelCache], tokens: list[int]) -> Tensor:
        return self._logits(self._hidden(caches, tokens, last_only=False))

    def _hidden(self, caches: list[PanelCache], tokens: list[int], last_only: bool) -> Floats:
        spans, rotation = self._place(caches)
        threads = min(torch.get_num_threads(), numba.config.NUMBA_NUM_THREADS)  # type: ignore[attr-defined]
        numba.set_num_threads(threads)
        x: Floats = self._embedding[tokens].float().numpy()
        for index, layer in enumerate(self._layers):
            qkv = matmul(rms_norm(x, layer.attention_norm, self._epsilon), *layer.qkv)
            qkv = self._normalized(qkv.reshape(len(x), -1, self._size), layer)
            # Of a prompt, the last layer needs only the keys and values, and its last token.
            first = -1 if last_only and layer is self._layers[-1] else 0
            place = (index, self._heads, layer.window, threads)
            mixed = attend(qkv, rotation, spans, spans[first:], *place)
            x = x[first:] + matmul(mixed.reshape(len(x), -1)[first:], *layer.output)
            x += matmul(
                gated(matmul(rms_norm(x, layer.mlp_norm, self._epsilon), *layer.gate_up)),
                *layer.down,
            )
        return x

    def _logits(self, hidden: Floats) -> Tensor:
        logits: Tensor = self._head(torch.from_numpy(rms_norm(hidden, self._norm, self._epsilon)))
        return logits

    def _place(self, caches: list[PanelCache]) -> tuple[Integers, Floats]:
        """Each token's slot, and the rotation that transformers gives its position."""
        spans: list[tuple[int, ...]] = []
        positions: list[int] = []
        for cache in caches:
            spans += cache.spans(first_row=len(positions))
            positions += cache.position[cache.new].tolist()
        cos, sin = self._rotary(torch.empty(0), torch.tensor([positions]))
        return np.array(spans, np.int64), torch.stack((cos[0], sin[0]), dim=1).numpy()

    def _normalized(self, qkv: Floats, layer: _Layer) -> Floats:
        if layer.query_key_norms:
            parts = qkv[:, : -2 * self._heads], qkv[:, -2 * self._heads : -self._heads]
            for part, weight in zip(parts, layer.query_key_norms, strict=True):
                rows = np.ascontiguousarray(part).reshape(-1, self._size)
                part[:] = rms_norm(rows, weight, self._epsilon).reshape(part.shape)
        return qkv


def _load_layer(hollow: HollowModel, index: int) -> _Layer:
    def norm(name: str) -> Floats:
        return hollow.dense(f"model.layers.{index}.{name}.weight").numpy()

    def panels(block: str, *names: str) -> Panels:
        return load_panels(hollow, *(f"model.layers.{index}.{block}.{n}_proj" for n in names))

    config, attention = (
        hollow.model.config,
        hollow.model.get_submodule(f"model.layers.{index}.self_attn"),
    )
    windowed = config if config.model_type == "mistral" else attention
    normed = hasattr(attention, "q_norm")
    return _Layer(
        attention_norm=norm("input_layernorm"),
        qkv=panels("self_attn", "q", "k", "v"),
        query_key_norms=(norm("self_attn.q_norm"), norm("self_attn.k_norm")) if normed else None,
        window=getattr(windowed, "sliding_window", None) or 2**30,
        output=panels("self_attn", "o"),
        mlp_norm=norm("post_attention_layernorm"),
        gate_up=panels("mlp", "gate", "up"),
        down=panels("mlp", "down"),
    )
