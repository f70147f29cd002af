"""Loads a model with the best layers for its quantized weights, and has those for a CPU."""

import logging
from functools import partial

import torch
from torch import Tensor
from transformers import PreTrainedModel

from domain.deployment.gpu_memory import WeightLayout
from gpu.engine import cpu_kernels
from gpu.engine.compact_linear import CompactLinear, UnpackingLinear
from gpu.engine.cpu_kernels.matmul import Panels, matmul
from gpu.engine.cuda_linear import kernel_layer
from gpu.model.lazy_model import LazyModel
from gpu.model.packing import QuantizedWeight, round_activations

log = logging.getLogger("replica")


def load_model(lazy: LazyModel, layout: WeightLayout | None) -> PreTrainedModel:
    """`layout` is None on a CPU."""
    replaced = [] if layout is WeightLayout.BF16 else list(lazy.quantized_layers())
    unpacking = []
    for name in replaced:
        layer = _best_layer(lazy, name, layout)
        layer.read_weight = partial(lazy.dense, f"{name}.weight")
        lazy.model.set_submodule(name, layer)
        if isinstance(layer, UnpackingLinear):
            unpacking.append(name)
    if unpacking and layout is WeightLayout.KERNELS:
        log.warning(
            "%d of %d layers, such as %s, have a shape that the kernel does not take, "
            "and are dequantized at each step.",
            len(unpacking),
            len(replaced),
            unpacking[0],
        )
    lazy.load_all_except(replaced)
    return lazy.model


def load_panels(lazy: LazyModel, *names: str) -> Panels:
    """Fuse int8 layers that share an input into one matrix."""
    values, scales, biases = [], [], []
    for name in names:
        weight, bias = _read_quantized(lazy, name), _read_bias(lazy, name)
        values.append(weight.values)
        scales.append(weight.scale[:, 0].float())
        biases.append(torch.zeros(len(weight.values)) if bias is None else bias)
    return Panels.of(*(torch.cat(parts).numpy() for parts in (values, scales, biases)))


class PanelLinear(CompactLinear):
    """int8 weights, multiplied by our CPU kernel."""

    def __init__(self, panels: Panels, bias: Tensor | None) -> None:
        super().__init__(bias)
        self._panels = panels  # They include the bias.

    def forward(self, x: Tensor) -> Tensor:
        y = matmul(x.reshape(-1, x.shape[-1]).contiguous().numpy(), *self._panels)
        return torch.from_numpy(y).reshape(*x.shape[:-1], -1)


class HalfLinear(CompactLinear):
    """fp16 weights for FBGEMM: fp32 arithmetic with half the memory traffic."""

    def __init__(self, weight: Tensor, bias: Tensor | None = None) -> None:
        super().__init__(bias)
        self._packed = torch.ops.quantized.linear_prepack_fp16(weight, bias)

    def forward(self, x: Tensor) -> Tensor:
        y: Tensor = torch.ops.quantized.linear_dynamic_fp16(x, self._packed)
        return y


class Fp8HalfLinear(CompactLinear):
    """fp16 holds each FP8 value exactly, so the scale is applied to the output."""

    def __init__(self, weight: QuantizedWeight, bias: Tensor | None) -> None:
        super().__init__(bias)
        self._product = HalfLinear(weight.values.float())
        self._scale = weight.scale[:, 0].float()

    def forward(self, x: Tensor) -> Tensor:
        return self._biased(self._product(round_activations(x)).mul_(self._scale))


def _best_layer(lazy: LazyModel, name: str, layout: WeightLayout | None) -> CompactLinear:
    bias = _read_bias(lazy, name)
    if layout is None and cpu_kernels.available():
        return _cpu_layer(lazy, name, bias)
    weight = _read_quantized(lazy, name).to(lazy.device)
    layer = kernel_layer(weight, lazy.bits, bias) if layout is WeightLayout.KERNELS else None
    return layer or UnpackingLinear(weight, lazy.bits, bias)


def _cpu_layer(lazy: LazyModel, name: str, bias: Tensor | None) -> CompactLinear:
    outputs, inputs = lazy.model.get_parameter(f"{name}.weight").shape
    if lazy.is_int8(f"{name}.weight") and Panels.fit(outputs, inputs):
        return PanelLinear(load_panels(lazy, name), bias)
    weight = _read_quantized(lazy, name)
    if lazy.is_fp8:
        return Fp8HalfLinear(weight, bias)
    return HalfLinear(weight.dequantize(torch.float32), bias)


def _read_quantized(lazy: LazyModel, name: str) -> QuantizedWeight:
    weight = lazy.read(f"{name}.weight")
    assert isinstance(weight, QuantizedWeight)
    return weight


def _read_bias(lazy: LazyModel, name: str) -> Tensor | None:
    return lazy.dense(f"{name}.bias") if f"{name}.bias" in lazy.locations else None
