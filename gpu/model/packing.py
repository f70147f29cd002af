"""Rounds weights to integers, and packs them in compressed-tensors' `pack-quantized` layout."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

_CHUNK_WEIGHTS = 2**18


@dataclass(frozen=True)
class QuantizedWeight:
    """A weight matrix as integers, with a scale for each row or each group within a row."""

    values: Tensor  # int8 [outputs, inputs]
    scale: Tensor  # [outputs, groups]

    def dequantize(self, dtype: torch.dtype) -> Tensor:
        groups = self.values.unflatten(1, (self.scale.shape[1], -1))
        weight: Tensor = groups.to(dtype).mul_(self.scale.to(dtype)[..., None])
        return weight.flatten(1)


def round_to_nearest(weight: Tensor, bits: int, group_size: int | None = None) -> QuantizedWeight:
    limit = 2 ** (bits - 1)
    groups = weight.unflatten(1, (-1, group_size or weight.shape[1]))
    values = torch.empty_like(groups, dtype=torch.int8)
    scale = weight.new_empty(groups.shape[:2])
    # On a CPU, work in chunks of rows that stay in its cache through all the passes.
    rows = max(1, _CHUNK_WEIGHTS // weight.shape[1]) if weight.is_cpu else len(weight)
    chunks = zip(groups.split(rows), values.split(rows), scale.split(rows), strict=True)
    for chunk, out, out_scale in chunks:
        scaled = chunk.to(torch.float32, copy=True)
        out_scale.copy_(stored_scale(scaled.abs().amax(-1), bits, weight.dtype))
        out.copy_(scaled.div_(out_scale.float()[..., None]).round_().clamp_(-limit, limit - 1))
    return QuantizedWeight(values.flatten(1), scale)


def stored_scale(peak: Tensor, bits: int, dtype: torch.dtype) -> Tensor:
    """The scale in its storage dtype, so that rounding uses the value that loaders will read."""
    scale: Tensor = peak / (2 ** (bits - 1) - 0.5)
    return scale.to(dtype).clamp_min(torch.finfo(dtype).tiny)


def pack(values: Tensor, bits: int) -> Tensor:
    """Offset by 2^(bits-1), and fill int32 words from their low bits."""
    unsigned: Tensor = values.view(torch.uint8) + 2 ** (bits - 1)
    if padding := -values.shape[1] % (32 // bits):
        unsigned = pad(unsigned, (0, padding))
    if bits == 4:
        unsigned = unsigned[:, 0::2] | unsigned[:, 1::2] << 4
    return unsigned.contiguous().view(torch.int32)


def unpack(packed: Tensor, bits: int, inputs: int) -> Tensor:
    unsigned = packed.contiguous().view(torch.uint8)
    if bits == 4:
        unsigned = torch.stack((unsigned & 15, unsigned >> 4), dim=-1).flatten(1)
    signed: Tensor = unsigned[:, :inputs] - 2 ** (bits - 1)
    return signed.view(torch.int8)
