"""The base of the linear layers that keep quantized weights small, and the one for any device."""

from collections.abc import Callable
from functools import cached_property

from torch import Tensor, nn
from torch.nn.functional import linear

from gpu.model.packing import FP8, QuantizedWeight, pack, round_activations, unpack


class CompactLinear(nn.Module):
    """Replaces an nn.Linear."""

    read_weight: Callable[[], Tensor]

    def __init__(self, bias: Tensor | None) -> None:
        super().__init__()
        self.bias = bias

    @cached_property
    def weight(self) -> Tensor:
        """Read only if the model's code asks for it, as Mamba's does for one small layer."""
        return self.read_weight()

    def _biased(self, y: Tensor) -> Tensor:
        return y if self.bias is None else y.add_(self.bias)


class UnpackingLinear(CompactLinear):
    """Dequantizes its weights on each call. It is slow, and only for layers without a kernel."""

    def __init__(self, weight: QuantizedWeight, bits: int, bias: Tensor | None) -> None:
        super().__init__(bias)
        self._is_int4 = bits == 4
        self._stored = pack(weight.values, bits) if self._is_int4 else weight.values
        self._scale = weight.scale

    def forward(self, x: Tensor) -> Tensor:
        values = unpack(self._stored, 4, x.shape[-1]) if self._is_int4 else self._stored
        if values.dtype == FP8:
            x = round_activations(x)
        return linear(x, QuantizedWeight(values, self._scale).dequantize(x.dtype), self.bias)
