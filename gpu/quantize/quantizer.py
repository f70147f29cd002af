"""Writes a checkpoint in the compressed-tensors format, one part at a time, in bounded memory."""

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
from gpu.model.architecture import sanitized_config
from gpu.model.checkpoint import PendingShards, open_shard, packed_tensors, read_packed
from gpu.model.lazy_model import LazyModel
from gpu.model.packing import QuantizedWeight, round_to_nearest
from gpu.model.scheme import choose_scheme
from gpu.quantize.calibration import calibration_tokens
from gpu.quantize.gptq import Hessian, gptq

PART_WEIGHTS = 2**26  # An output file holds about this many, which bounds memory.


class Quantizer:
    """Reads each source shard when it is needed, and calls `on_written` for each finished file.

    It resumes an interrupted run by keeping the parts that are already written.
    """

    def __init__(
        self,
        source: Path,
        pending: PendingShards,
        quantization: Quantization,
        out: Path,
        on_written: Callable[[Path], None],
        report: Callable[[str], None],
    ) -> None:
        self._source = source
        self._out = out
        self._on_written = on_written
        self._report = report
        self._lazy = LazyModel(source, device(), pending=pending)
        self.scheme = choose_scheme(self._lazy.model, quantization)
        self._parts = self._plan_parts()
        self._unwritten = deque(self._parts)
        self._calibrated: dict[str, QuantizedWeight] = {}  # kept until their part is written
        self._last_input: tuple[Tensor, Hessian] | None = None

    @torch.inference_mode()
    def run(self) -> None:
        if self.scheme.group_size and self.scheme.targets:
            self._calibrate()
        while self._unwritten:
            self._write(self._unwritten.popleft())
        self._write_small_files()

    def _plan_parts(self) -> dict[Path, list[str]]:
        """Assign tensors to output files: in model order for GPTQ, otherwise in download order."""
        shapes = self._lazy.checkpoint.shapes
        owners: dict[str, str] = {}  # Tied weights are written once.
        for name, stored in self._lazy.checkpoint_names.items():
            if stored not in owners or name == stored:
                owners[stored] = name
        ordered = list(owners)
        if not self.scheme.group_size:
            ordered = [stored for stored in shapes if stored in owners]
        parts: list[list[str]] = []
        size = PART_WEIGHTS
        for stored in ordered:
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
        """Run GPTQ in one forward pass over the calibration set.

        Each layer is quantized just before it runs, so it also corrects earlier layers' errors.
        """
        model = self._lazy.model
        self._lazy.stream_layers()
        for name in self.scheme.targets:
            module = model.get_submodule(name.removesuffix(".weight"))
            module.register_forward_pre_hook(partial(self._quantize_layer, name))
        model.base_model(calibration_tokens(self._source).to(device()), use_cache=False)

    def _quantize_layer(self, name: str, module: nn.Module, inputs: tuple[Tensor]) -> None:
        self._report(f"calibrating {name}")
        part = next(path for path, names in self._parts.items() if name in names)
        if part.exists():
            with open_shard(part) as file:
                weight = read_packed(file, self._name_in_artifact(name), self.scheme.bits)
        else:
            # Consecutive layers with the same input, such as Q, K and V, share a Hessian.
            if self._last_input is None or self._last_input[0] is not inputs[0]:
                self._last_input = inputs[0], Hessian.of(inputs[0])
            assert self.scheme.group_size
            _, hessian = self._last_input
            weight = gptq(
                self._read_weight(name), hessian, self.scheme.bits, self.scheme.group_size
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
            temporary = part.with_suffix(".partial")
            save_file(tensors, temporary, {"format": "pt"})
            with temporary.open("rb") as file:
                os.fsync(file.fileno())  # A resumed run trusts any part, even after a power cut.
            temporary.rename(part)
        self._on_written(part)

    def _convert(self, name: str) -> dict[str, Tensor]:
        if name not in self.scheme.targets:
            return {self._name_in_artifact(name): self._read_weight(name).cpu()}
        bits = self.scheme.bits
        weight = self._calibrated.pop(name, None)
        if weight is None:
            weight = round_to_nearest(self._read_weight(name), bits, self.scheme.group_size)
        if not weight.scale.isfinite().all():
            raise UnusableModel(
                f"The tensor {name} contains NaN or infinity.", "Submit an earlier checkpoint."
            )
        return packed_tensors(self._name_in_artifact(name), weight, bits)

    def _read_weight(self, name: str) -> Tensor:
        tensor = self._lazy.read(name)
        if isinstance(tensor, Tensor) and name not in self.scheme.targets:
            return tensor
        if isinstance(tensor, Tensor) and tensor.is_floating_point():
            return tensor.to(device())
        raise UnusableModel(
            f"The tensor {name} contains integers, so it is already quantized.",
            "Submit the full-precision model that it was made from.",
        )

    def _name_in_artifact(self, name: str) -> str:
        """The name in the source checkpoint, with any missing base-model prefix restored."""
        stored = self._lazy.checkpoint_names[name]
        return name if name.endswith(stored) else stored

    def _write_small_files(self) -> None:
        weight_map: dict[str, str] = {}
        for part in self._parts:
            with open_shard(part) as file:
                weight_map |= dict.fromkeys(file.offset_keys(), part.name)
        size = sum(part.stat().st_size for part in self._parts)
        index = {"metadata": {"total_size": size}, "weight_map": weight_map}
        config = sanitized_config(self._source)
        if self.scheme.targets:
            config["quantization_config"] = self.scheme.as_config()

        copied = [name for name in SMALL_FILES if name != CONFIG and (self._source / name).exists()]
        for name in copied:
            shutil.copyfile(self._source / name, self._out / name)
        for name, content in ((SHARD_INDEX, index), (CONFIG, config)):
            (self._out / name).write_text(json.dumps(content, indent=2))
        for name in (*copied, SHARD_INDEX, CONFIG):
            self._on_written(self._out / name)
