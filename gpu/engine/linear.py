"""Linear layers that keep quantized weights small in memory."""

from collections.abc import Callable
from functools import cached_property, partial

import torch
from torch import Tensor, nn
from torch.nn.functional import linear
from transformers import PreTrainedModel

from gpu.engine import cpu_kernels
from gpu.engine.cpu_kernels.matmul import Panels, matmul
from gpu.model.lazy_model import LazyModel
from gpu.model.packing import QuantizedWeight, pack, round_activations, unpack


def load_packed(lazy: LazyModel) -> PreTrainedModel:
    """Load the model, replacing each quantized layer with the fastest one for the device."""
    replaced = []
    for name, module in list(lazy.model.named_modules()):
        if isinstance(module, nn.Linear) and lazy.is_packed(f"{name}.weight"):
            layer = _best_layer(lazy, name, module)
            layer.read_weight = partial(lazy.dense, f"{name}.weight")
            layer.bias = lazy.dense(f"{name}.bias") if f"{name}.bias" in lazy.locations else None
            lazy.model.set_submodule(name, layer)
            replaced.append(name)
    lazy.load_all_except(replaced)
    return lazy.model


def load_panels(lazy: LazyModel, *names: str) -> Panels:
    """Fuse int8 layers that share an input into one matrix."""
    values, scales, biases = [], [], []
    for name in names:
        weight, bias = _read_quantized(lazy, name)
        values.append(weight.values)
        scales.append(weight.scale[:, 0].float())
        biases.append(torch.zeros(len(weight.values)) if bias is None else bias)
    return Panels.of(*(torch.cat(parts).numpy() for parts in (values, scales, biases)))


class CompactLinear(nn.Module):
    """Replaces an nn.Linear."""

    read_weight: Callable[[], Tensor]
    bias: Tensor | None

    @cached_property
    def weight(self) -> Tensor:
        """Read only if the model's code asks for it, as Mamba's does for one small layer."""
        return self.read_weight()


class PanelLinear(CompactLinear):
    """int8 weights, multiplied by our CPU kernel."""

    def __init__(self, panels: Panels) -> None:
        super().__init__()
        self._panels = panels

    def forward(self, x: Tensor) -> Tensor:
        y = matmul(x.reshape(-1, x.shape[-1]).contiguous().numpy(), *self._panels)
        return torch.from_numpy(y).reshape(*x.shape[:-1], -1)


class HalfLinear(CompactLinear):
    """fp16 weights for FBGEMM: fp32 arithmetic with half the memory traffic."""

    def __init__(self, weight: Tensor, bias: Tensor | None = None) -> None:
        super().__init__()
        self._packed = torch.ops.quantized.linear_prepack_fp16(weight, bias)

    def forward(self, x: Tensor) -> Tensor:
        y: Tensor = torch.ops.quantized.linear_dynamic_fp16(x, self._packed)
        return y


class Fp8Linear(CompactLinear):
    """FP8 without an FP8 kernel: rounds the activations, and multiplies in their dtype."""

    def __init__(self, weight: QuantizedWeight, bias: Tensor | None) -> None:
        super().__init__()
        self._weight = weight
        self._bias = bias

    def forward(self, x: Tensor) -> Tensor:
        return linear(round_activations(x), self._weight.dequantize(x.dtype), self._bias)


class Fp8HalfLinear(HalfLinear):
    """fp16 holds each FP8 value exactly, so the scale is applied to the output."""

    def __init__(self, weight: QuantizedWeight, bias: Tensor | None) -> None:
        super().__init__(weight.values.float())
        self._scale = weight.scale[:, 0].float()
        self._bias = bias

    def forward(self, x: Tensor) -> Tensor:
        y = super().forward(round_activations(x)).mul_(self._scale)
        return y if self._bias is None else y.add_(self._bias)


class PackedLinear(CompactLinear):
    """For CUDA and other devices: stores packed weights and dequantizes them on each call."""

    def __init__(
        self, weight: QuantizedWeight, bits: int, bias: Tensor | None, device: torch.device
    ) -> None:
        super().__init__()
        self._packed = pack(weight.values, bits).to(device)
        self._scale = weight.scale.to(device)
        self._bits = bits
        self._bias = bias

    def forward(self, x: Tensor) -> Tensor:
        weight = QuantizedWeight(unpack(self._packed, self._bits, x.shape[-1]), self._scale)
        return linear(x, weight.dequantize(x.dtype), self._bias)


def _best_layer(lazy: LazyModel, name: str, module: nn.Linear) -> CompactLinear:
    if lazy.device.type != "cpu" or not cpu_kernels.available():
        weight, bias = _read_quantized(lazy, name)
        if lazy.is_fp8:
            return Fp8Linear(weight.to(lazy.device), bias)
        return PackedLinear(weight, lazy.bits, bias, lazy.device)
    if lazy.is_int8(f"{name}.weight") and Panels.fit(module.out_features, module.in_features):
        return PanelLinear(load_panels(lazy, name))
    weight, bias = _read_quantized(lazy, name)
    if lazy.is_fp8:
        return Fp8HalfLinear(weight, bias)
    return HalfLinear(weight.dequantize(torch.float32), bias)


def _read_quantized(lazy: LazyModel, name: str) -> tuple[QuantizedWeight, Tensor | None]:
    weight = lazy.read(f"{name}.weight")
    assert isinstance(weight, QuantizedWeight)
    if f"{name}.bias" not in lazy.locations:
        return weight, None
    return weight, lazy.dense(f"{name}.bias")
