"""Which of a model's weights a profile quantizes, and how compressed-tensors says so."""

from dataclasses import dataclass
from typing import Any

from torch import nn
from transformers import PreTrainedModel

from domain.deployment.resources import Quantization
from gpu.model.architecture import decoder_layers

GROUPS = (128, 64, 32)  # the sizes that vLLM's kernels take


@dataclass(frozen=True)
class Scheme:
    bits: int
    group: int | None  # weights that share a scale; None for a whole row
    targets: frozenset[str]  # weights
    ignored: tuple[str, ...]  # the other nn.Linear modules, such as the head
    unquantized_layers: tuple[str, ...]  # modules in the layers that the profile cannot cover

    def as_config(self) -> dict[str, Any]:
        sharing = {"strategy": "group", "group_size": self.group} if self.group else {}
        weights = {"num_bits": self.bits, "type": "int", "symmetric": True, "strategy": "channel"}
        return {
            "quant_method": "compressed-tensors",
            "format": "pack-quantized",
            "quantization_status": "compressed",
            "config_groups": {"group_0": {"targets": ["Linear"], "weights": weights | sharing}},
            "ignore": self.ignored,
        }


def choose_scheme(model: PreTrainedModel, profile: Quantization) -> Scheme:
    layers = tuple(f"{name}." for name in decoder_layers(model))
    linear = {name: m for name, m in model.named_modules() if isinstance(m, nn.Linear)}
    matrices = [
        name.removesuffix(".weight")
        for name, parameter in model.named_parameters()
        if name.startswith(layers) and parameter.ndim == 2 and profile != "none"
    ]
    # The format covers nn.Linear alone, so not the Conv1D layers of GPT-2.
    widths = {name: linear[name].in_features for name in matrices if name in linear}
    group = None
    if profile == "q4":  # The largest group among those that divide the most layers.
        group = max(GROUPS, key=lambda size: sum(width % size == 0 for width in widths.values()))
    covered = {name for name, width in widths.items() if width % (group or 1) == 0}
    return Scheme(
        bits=4 if profile == "q4" else 8,
        group=group,
        targets=frozenset(f"{name}.weight" for name in covered),
        ignored=tuple(name for name in linear if name not in covered),
        unquantized_layers=tuple(name for name in matrices if name not in covered),
    )
