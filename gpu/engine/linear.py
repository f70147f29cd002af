"""Linear layers that keep quantized weights small in memory."""

import torch
from torch import Tensor, nn
from torch.nn.functional import linear
from transformers import PreTrainedModel

from gpu.engine import cpu_kernels
from gpu.engine.cpu_kernels.matmul import Panels, matmul
from gpu.model.lazy_model import HollowModel
from gpu.model.packing import Quantized, pack, unpack


def load_packed(hollow: HollowModel) -> PreTrainedModel:
    """The whole model, with the device's best layer for each quantized one. Others stay exact."""
    replaced = []
    for name, module in list(hollow.model.named_modules()):
        if isinstance(module, nn.Linear) and hollow.is_packed(f"{name}.weight"):
            hollow.model.set_submodule(name, _best_layer(hollow, name, module))
            replaced.append(name)
    hollow.fill_all_but(replaced)
    return hollow.model


def load_panels(hollow: HollowModel, *names: str) -> Panels:
    """`s0` layers that read the same input, as one matrix."""
    values, scales, biases = [], [], []
    for name in names:
        weight, bias = _quantized(hollow, name)
        values.append(weight.values)
        scales.append(weight.scale[:, 0].float())
        biases.append(torch.zeros(len(weight.values)) if bias is None else bias)
    return Panels.of(*(torch.cat(parts).numpy() for parts in (values, scales, biases)))


class PanelLinear(nn.Module):
    """int8 weights for our own kernel."""

    def __init__(self, panels: Panels) -> None:
        super().__init__()
        self._panels = panels

    def forward(self, x: Tensor) -> Tensor:
        y = matmul(x.reshape(-1, x.shape[-1]).contiguous().numpy(), *self._panels)
        return torch.from_numpy(y).reshape(*x.shape[:-1], -1)


class HalfLinear(nn.Module):
    """Weights packed as fp16 for FBGEMM: half the memory traffic of fp32, and its arithmetic."""

    def __init__(self, weight: Tensor, bias: Tensor | None = None) -> None:
        super().__init__()
        self._packed = torch.ops.quantized.linear_prepack_fp16(weight, bias)

    def forward(self, x: Tensor) -> Tensor:
        y: Tensor = torch.ops.quantized.linear_dynamic_fp16(x, self._packed)
        return y


class PackedLinear(nn.Module):
    """For CUDA, and any other device: keeps the packed bits, and widens them for one product."""

    def __init__(
        self, weight: Quantized, bits: int, bias: Tensor | None, device: torch.device
    ) -> None:
        super().__init__()
        self._packed, self._scale = pack(weight.values, bits).to(device), weight.scale.to(device)
        self._bits, self._bias = bits, bias

    def forward(self, x: Tensor) -> Tensor:
        weight = Quantized(unpack(self._packed, self._bits, x.shape[-1]), self._scale)
        return linear(x, weight.dequantize(x.dtype), self._bias)


def _best_layer(hollow: HollowModel, name: str, module: nn.Linear) -> nn.Module:
    if hollow.device.type != "cpu" or not cpu_kernels.available():
        weight, bias = _quantized(hollow, name)
        return PackedLinear(weight, hollow.bits, bias, hollow.device)
    if hollow.is_s0(f"{name}.weight") and Panels.fit(module.out_features, module.in_features):
        return PanelLinear(load_panels(hollow, name))
    weight, bias = _quantized(hollow, name)
    return HalfLinear(weight.dequantize(torch.float32), bias)


def _quantized(hollow: HollowModel, name: str) -> tuple[Quantized, Tensor | None]:
    weight = hollow.read(f"{name}.weight")
    assert isinstance(weight, Quantized)
    return weight, hollow.dense(f"{name}.bias") if f"{name}.bias" in hollow.names(name) else None
