"""Writes a checkpoint in the compressed-tensors format, part by part, in flat memory."""

import json
import math
import os
import shutil
from collections import deque
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor, nn

from domain.deployment.resources import Quantization
from domain.deployment.source import CONFIG, SHARD_INDEX, SMALL_FILES
from domain.errors import UnusableModel
from gpu.device import device
from gpu.model.architecture import plain_config
from gpu.model.checkpoint import PendingShards, open_shard, packed_tensors, read_packed
from gpu.model.lazy_model import HollowModel
from gpu.model.packing import Quantized, round_to_nearest
from gpu.model.scheme import choose_scheme
from gpu.quantize.calibration import calibration_tokens
from gpu.quantize.gptq import Sensitivity, gptq

PART_WEIGHTS = 2**26  # An output file holds about this many, which bounds memory.


class Quantizer:
    """Reads each shard when its turn comes, and hands on each file as soon as it is written.

    Parts that an interrupted run finished are kept.
    """

    def __init__(
        self,
        source: Path,
        arriving: PendingShards,
        profile: Quantization,
        out: Path,
        written: Callable[[Path], None],
        report: Callable[[str], None],
    ) -> None:
        self._source, self._out, self._written, self._report = source, out, written, report
        self._hollow = HollowModel(source, device(), arriving=arriving)
        self.scheme = choose_scheme(self._hollow.model, profile)
        self._parts = self._plan_parts()
        self._unwritten = deque(self._parts)
        self._calibrated: dict[str, Quantized] = {}  # until their part is written
        self._last_input: tuple[Tensor, Sensitivity] | None = None

    @torch.inference_mode()
    def run(self) -> None:
        if self.scheme.group and self.scheme.targets:
            self._calibrate()
        while self._unwritten:
            self._write(self._unwritten.popleft())
        self._write_small_files()

    def _plan_parts(self) -> dict[Path, list[str]]:
        """Calibration goes in the model's order. Rounding goes in that of the download."""
        stored_as, shapes = self._hollow.stored_as, self._hollow.checkpoint.shapes
        owners: dict[str, str] = {}  # Tied weights are written once.
        for name, stored in stored_as.items():
            if stored not in owners or name == stored:
                owners[stored] = name
        parts: list[list[str]] = []
        size = PART_WEIGHTS
        for stored in owners if self.scheme.group else filter(owners.__contains__, shapes):
            if size >= PART_WEIGHTS:
                parts.append([])
                size = 0
            parts[-1].append(owners[stored])
            size += math.prod(shapes[stored])
        total = len(parts)
        return {
            self._out / f"model-{number:05}-of-{total:05}.safetensors": names
            for number, names in enumerate(parts, start=1)
        }

    def _calibrate(self) -> None:
        """One pass over the text. Each layer is quantized as its input reaches it, so that it
        also makes up for the errors of all before it."""
        model = self._hollow.model
        self._hollow.stream()
        for name in self.scheme.targets:
            module = model.get_submodule(name.removesuffix(".weight"))
            module.register_forward_pre_hook(partial(self._quantize_in_passing, name))
        model.base_model(calibration_tokens(self._source).to(device()), use_cache=False)

    def _quantize_in_passing(self, name: str, module: nn.Module, inputs: tuple[Tensor]) -> None:
        self._report(f"calibrating {name}")
        part = next(path for path, names in self._parts.items() if name in names)
        if part.exists():
            with open_shard(part) as file:
                weight = read_packed(file, self._name_in_artifact(name), self.scheme.bits)
        else:
            if self._last_input is None or self._last_input[0] is not inputs[0]:
                self._last_input = inputs[0], Sensitivity.of(inputs[0])
            assert self.scheme.group
            weight = gptq(
                self._original(name), self._last_input[1], self.scheme.bits, self.scheme.group
            )
            self._calibrated[name] = weight
        module.get_parameter("weight").copy_(weight.dequantize(torch.float32))
        while self._unwritten and self._is_complete(self._unwritten[0]):
            self._write(self._unwritten.popleft())

    def _is_complete(self, part: Path) -> bool:
        targets = self.scheme.targets.intersection(self._parts[part])
        return part.exists() or targets <= self._calibrated.keys()

    def _write(self, part: Path) -> None:
        if not part.exists():
            tensors: dict[str, Tensor] = {}
            for name in self._parts[part]:
                self._report(f"writing {name}")
                tensors |= self._convert(name)
            unfinished = part.with_suffix(".partial")
            save_file(tensors, unfinished, {"format": "pt"})
            with unfinished.open("rb") as file:
                os.fsync(file.fileno())  # After a power cut, a part that exists is trusted.
            unfinished.rename(part)
        self._written(part)

    def _convert(self, name: str) -> dict[str, Tensor]:
        if name not in self.scheme.targets:
            return {self._name_in_artifact(name): self._original(name).cpu()}
        bits, group = self.scheme.bits, self.scheme.group
        weight = self._calibrated.pop(name, None) or round_to_nearest(
            self._original(name), bits, group
        )
        if not weight.scale.isfinite().all():
            raise UnusableModel(
                f"The tensor {name} holds NaN or infinity.", "Submit an earlier checkpoint."
            )
        return packed_tensors(self._name_in_artifact(name), weight, bits)

    def _original(self, name: str) -> Tensor:
        tensor = self._hollow.read(name)
        if isinstance(tensor, Tensor) and name not in self.scheme.targets:
            return tensor
        if isinstance(tensor, Tensor) and tensor.is_floating_point():
            return tensor.to(device())
        raise UnusableModel(
            f"The tensor {name} holds integers, so it is already quantized.",
            "Submit the full-precision model that it was made from.",
        )

    def _name_in_artifact(self, name: str) -> str:
        stored = self._hollow.stored_as[name]
        return name if name.endswith(stored) else stored  # Only a lost prefix is mended.

    def _write_small_files(self) -> None:
        weight_map: dict[str, str] = {}
        for part in self._parts:
            with open_shard(part) as file:
                weight_map |= dict.fromkeys(file.offset_keys(), part.name)
        size = sum(part.stat().st_size for part in self._parts)
        index = {"metadata": {"total_size": size}, "weight_map": weight_map}
        config = plain_config(self._source)
        if self.scheme.targets:
            config["quantization_config"] = self.scheme.as_config()

        copied = [name for name in SMALL_FILES if name != CONFIG and (self._source / name).exists()]
        for name in copied:
            shutil.copyfile(self._source / name, self._out / name)
        for name, content in ((SHARD_INDEX, index), (CONFIG, config)):
            (self._out / name).write_text(json.dumps(content, indent=2))
        for name in (*copied, SHARD_INDEX, CONFIG):
            self._written(self._out / name)
