"""Writes a checkpoint in the compressed-tensors format, shard by shard, in flat memory."""

import json
import math
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor, nn

from domain.errors import UnusableModel
from domain.resources import Quantization
from domain.source import CONFIG, SHARD_INDEX, SMALL_FILES, Shapes
from gpu.architecture import decoder_layers, locate_tensors, plain_config, skeleton
from gpu.checkpoint import open_shard
from gpu.device import device
from gpu.packing import pack, round_to_nearest

PART_WEIGHTS = 2**27  # An output file holds about this many, which bounds memory.


class Quantizer:
    """`source` needs only its small files at first, and each shard when its turn comes."""

    def __init__(self, source: Path, shapes: Shapes, profile: Quantization, out: Path) -> None:
        self._source, self._shapes, self._out = source, shapes, out
        model = skeleton(source)
        self._names: dict[str, str] = {}  # in the source: in the model
        for name, stored in locate_tensors(model, shapes).items():
            if stored not in self._names or name == stored:
                self._names[stored] = name

        blocks = tuple(f"{name}." for name in decoder_layers(model))
        linear = [name for name, module in model.named_modules() if isinstance(module, nn.Linear)]
        matrices = [
            name.removesuffix(".weight")
            for name, parameter in model.named_parameters()
            if name.startswith(blocks) and parameter.ndim == 2 and profile != "none"
        ]
        # The format covers nn.Linear alone, so not the Conv1D layers of GPT-2.
        self._targets = set(matrices) & set(linear)
        self._ignored = [name for name in linear if name not in self._targets]
        self.left_alone = tuple(name for name in matrices if name not in self._targets)
        self._parts: list[Path] = []

    def convert(self, shard: str, report: Callable[[str], None]) -> Iterator[Path]:
        """Write the parts of one shard. Those that an interrupted run finished are kept."""
        with open_shard(self._source / shard) as file:
            for names in self._split(name for name in file.offset_keys() if name in self._names):
                part = self._out / f"model-{len(self._parts) + 1:05}.safetensors"
                if not part.exists():
                    tensors: dict[str, Tensor] = {}
                    for name in names:
                        report(f"{shard}: {name}")
                        tensors |= self._convert(name, file.get_tensor(name))
                    save_file(tensors, part.with_suffix(".partial"), {"format": "pt"})
                    part.with_suffix(".partial").rename(part)
                self._parts.append(part)
                yield part

    def finish(self) -> list[Path]:
        """Write the index, the config and the tokenizer."""
        weight_map: dict[str, str] = {}
        for part in self._parts:
            with open_shard(part) as file:
                weight_map |= dict.fromkeys(file.offset_keys(), part.name)
        size = sum(part.stat().st_size for part in self._parts)
        config = plain_config(self._source)
        if self._targets:
            config["quantization_config"] = self._scheme()

        copied = [name for name in SMALL_FILES if name != CONFIG and (self._source / name).exists()]
        for name in copied:
            shutil.copyfile(self._source / name, self._out / name)
        index = {"metadata": {"total_size": size}, "weight_map": weight_map}
        (self._out / SHARD_INDEX).write_text(json.dumps(index, indent=2))
        (self._out / CONFIG).write_text(json.dumps(config, indent=2))
        return [self._out / name for name in (*copied, SHARD_INDEX, CONFIG)]

    def _split(self, names: Iterator[str]) -> Iterator[list[str]]:
        part: list[str] = []
        size = 0
        for name in names:
            part.append(name)
            size += math.prod(self._shapes[name])
            if size >= PART_WEIGHTS:
                yield part
                part, size = [], 0
        if part:
            yield part

    def _convert(self, stored: str, tensor: Tensor) -> dict[str, Tensor]:
        in_model = self._names[stored]
        name = in_model if in_model.endswith(stored) else stored  # Only a lost prefix is mended.
        if in_model.removesuffix(".weight") not in self._targets:
            return {name: tensor}
        if not tensor.is_floating_point():
            raise UnusableModel(
                f"The tensor {name} holds {tensor.dtype}, so it is already quantized.",
                "Submit the full-precision model that it was made from.",
            )
        weight = round_to_nearest(tensor.to(device()), bits=8)
        if not weight.scale.isfinite().all():
            raise UnusableModel(
                f"The tensor {name} holds NaN or infinity.", "Submit an earlier checkpoint."
            )
        return {
            f"{name}_packed": pack(weight.values, bits=8).cpu(),
            f"{name}_scale": weight.scale.cpu(),
            f"{name}_shape": torch.tensor(tensor.shape),
        }

    def _scheme(self) -> dict[str, Any]:
        weights = {"num_bits": 8, "type": "int", "symmetric": True, "strategy": "channel"}
        return {
            "quant_method": "compressed-tensors",
            "format": "pack-quantized",
            "quantization_status": "compressed",
            "config_groups": {"group_0": {"targets": ["Linear"], "weights": weights}},
            "ignore": self._ignored,
        }
