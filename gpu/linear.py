"""Linear layers that keep quantized weights small in memory."""

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from gpu.device import compute_dtype
from gpu.packing import Quantized


def make_linear(weight: Tensor | Quantized, bias: Tensor | None, device: torch.device) -> nn.Module:
    """The fastest layer for this device. Weights that were not quantized stay exact."""
    if isinstance(weight, Tensor):
        return DenseLinear(weight.to(device, compute_dtype(device)), bias)
    if device.type == "cpu" and "fbgemm" in torch.backends.quantized.supported_engines:
        return HalfLinear(weight.dequantize(torch.float32), bias)
    return IntegerLinear(Quantized(weight.values.to(device), weight.scale.to(device)), bias)


class DenseLinear(nn.Module):
    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__()
        self.weight, self.bias = weight, bias

    def forward(self, x: Tensor) -> Tensor:
        return linear(x, self.weight, self.bias)


class HalfLinear(nn.Module):
    """Weights packed as fp16 for FBGEMM: half the memory traffic, and fp32 arithmetic."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__()
        self._packed = torch.ops.quantized.linear_prepack_fp16(weight, bias)

    def forward(self, x: Tensor) -> Tensor:
        y: Tensor = torch.ops.quantized.linear_dynamic_fp16(x, self._packed)
        return y


class IntegerLinear(nn.Module):
    """Keeps the integers, and widens them for the length of one product."""

    def __init__(self, weight: Quantized, bias: Tensor | None) -> None:
        super().__init__()
        self._weight, self.bias = weight, bias

    def forward(self, x: Tensor) -> Tensor:
        return linear(x, self._weight.dequantize(x.dtype), self.bias)
