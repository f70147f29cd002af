"""Linear layers that hand quantized weights to torch's CUDA kernels."""

from functools import cache

import torch
from torch import Tensor
from torch.nn.functional import linear

from gpu.engine.compact_linear import CompactLinear
from gpu.model.packing import FP8, QuantizedWeight, quantize_activations

# The int4 kernel reads all the weights once for each 16 rows. For more rows than this, it moves
# less memory to dequantize them once. No decoding step has more: 16 requests of 16 candidates.
MAX_KERNEL_ROWS = 256
_GROUP_SIZES = (256, 128, 64, 32)  # those that the int4 kernel takes
_TILE_OUTPUTS = 8
_TILE_INPUTS = 16
_FP8_ALIGNMENT = 16


def kernel_layer(weight: QuantizedWeight, bits: int, bias: Tensor | None) -> CompactLinear | None:
    """None if the kernel for this format does not take the weight's shape."""
    outputs, inputs = weight.values.shape
    if weight.values.dtype == FP8:
        fits = outputs % _FP8_ALIGNMENT == 0 and inputs % _FP8_ALIGNMENT == 0
        return Fp8Linear(weight, bias) if fits else None
    if outputs % _TILE_OUTPUTS or inputs % _GROUP_SIZES[-1]:
        return None
    return Int4Linear(weight, bias) if bits == 4 else Int8Linear(weight, bias)


class Fp8Linear(CompactLinear):
    """Multiplies FP8 activations by FP8 weights, with a scale for each token and each output."""

    def __init__(self, weight: QuantizedWeight, bias: Tensor | None) -> None:
        super().__init__(bias)
        self._values = weight.values.T  # The kernel wants it column-major.
        self._scale = weight.scale.float().reshape(1, -1)

    def forward(self, x: Tensor) -> Tensor:
        values, scale = quantize_activations(_rows(x))
        y = torch._scaled_mm(values, self._values, scale, self._scale, self.bias, out_dtype=x.dtype)
        return y.reshape(*x.shape[:-1], -1)


class Int4Linear(CompactLinear):
    def __init__(self, weight: QuantizedWeight, bias: Tensor | None) -> None:
        super().__init__(bias)
        self._group_size = weight.values.shape[1] // weight.scale.shape[1]
        self._tiles = _tile(weight.values.view(torch.uint8) + 8, self._group_size)
        scale = weight.scale.T.bfloat16()
        self._scales_and_zeros = torch.stack((scale, torch.zeros_like(scale)), -1).contiguous()

    def forward(self, x: Tensor) -> Tensor:
        rows = _rows(x)
        if len(rows) > MAX_KERNEL_ROWS:
            values = _untile(self._tiles).sub_(8).view(torch.int8)
            weight = QuantizedWeight(values, self._scales_and_zeros[..., 0].T)
            return linear(x, weight.dequantize(x.dtype), self.bias)
        y = torch._weight_int4pack_mm(rows, self._tiles, self._group_size, self._scales_and_zeros)
        return self._biased(y).reshape(*x.shape[:-1], -1)


class Int8Linear(CompactLinear):
    """Runs on the int4 kernel, with each weight split into its high and its low four bits.

    torch's own int8 kernel for CUDA computes each output in one thread, without tensor cores.
    """

    def __init__(self, weight: QuantizedWeight, bias: Tensor | None) -> None:
        super().__init__(bias)
        outputs, inputs = weight.values.shape
        self._group_size = next(size for size in _GROUP_SIZES if inputs % size == 0)
        unsigned = weight.values.view(torch.uint8) + 128
        self._tiles = _tile(torch.cat((unsigned >> 4, unsigned & 15), 1), self._group_size)
        self._place_values = _place_values(inputs // self._group_size, outputs, unsigned.device)
        self._scale = weight.scale[:, 0].float()

    def forward(self, x: Tensor) -> Tensor:
        rows = _rows(x)
        if len(rows) > MAX_KERNEL_ROWS:
            high, low = _untile(self._tiles).chunk(2, 1)
            values = low.add(high, alpha=16).sub_(128).view(torch.int8)
            y = linear(rows, values.to(x.dtype))
        else:
            twice = torch.cat((rows, rows), 1)
            y = torch._weight_int4pack_mm(twice, self._tiles, self._group_size, self._place_values)
        return self._biased(y.mul_(self._scale)).reshape(*x.shape[:-1], -1)


@cache
def _place_values(groups: int, outputs: int, device: torch.device) -> Tensor:
    """The kernel reads four bits as (bits - 8) * scale + zero. Layers of one shape share these.

    An int8 weight is (high - 8) * 16 + 0, plus (low - 8) * 1 + 8.
    """
    halves = torch.tensor([[16, 0], [1, 8]], dtype=torch.bfloat16, device=device)
    return halves.repeat_interleave(groups, 0).unsqueeze(1).repeat(1, outputs, 1)


def _rows(x: Tensor) -> Tensor:
    return x.reshape(-1, x.shape[-1]).contiguous()


def _tile(nibbles: Tensor, group_size: int) -> Tensor:
    """Arrange values from 0 to 15 as the int4 kernel reads them."""
    pairs = (nibbles[:, 0::2] << 4 | nibbles[:, 1::2]).contiguous()
    return torch._convert_weight_to_int4pack(pairs, min(8, group_size // _TILE_INPUTS))


def _untile(tiles: Tensor) -> Tensor:
    """The inverse of `_tile`, which torch lacks.

    Tiles are [outputs / 8, blocks of inputs, 32 threads, words]. Four threads share an output,
    and a word covers 32 inputs. Thread t holds inputs 2t, 2t + 8, 2t + 16 and 2t + 24 in the
    word's low half, and the input after each of them in its high half.
    """
    count, blocks, _, words = tiles.shape
    pairs = tiles.view(torch.uint8)
    nibbles = torch.stack((pairs & 15, pairs >> 4), -1)
    # tile, block, output, thread, word, half, place in the half
    nibbles = nibbles.view(count, blocks, _TILE_OUTPUTS, 4, words, 2, 4)
    return nibbles.permute(0, 2, 1, 4, 6, 3, 5).reshape(count * _TILE_OUTPUTS, -1)
