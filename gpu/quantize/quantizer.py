"""Writes a checkpoint in the compressed-tensors format, one part at a time, in bounded memory."""

import json
import math
import os
import shutil
from collections import deque
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import cast

import torch
from safetensors.torch import save_file
from torch import Tensor, nn

from domain.deployment.resources import Quantization
from domain.deployment.source import SHARD_INDEX, SMALL_FILES
from domain.errors import UnusableModel
from gpu.device import device
from gpu.model.checkpoint import PendingShards, open_shard, packed_tensors, read_packed
from gpu.model.experts import expert_weights
from gpu.model.lazy_model import LazyModel
from gpu.model.packing import QuantizedWeight, round_to_fp8, round_to_nearest
from gpu.model.scheme import choose_scheme
from gpu.quantize.calibration import calibration_tokens
from gpu.quantize.contents import Entry, plan_parts, rewritten_files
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
        self.scheme = choose_scheme(self._lazy.model, self._lazy.locations, quantization)
        parts = plan_parts(self._lazy, self.scheme, PART_WEIGHTS)
        self._parts = {out / name: entries for name, entries in parts.items()}
        self._part_of = {e.source: out / name for name in parts for e in parts[name] if e.quantized}
        self._unwritten = deque(self._parts)
        self._calibrated: dict[str, QuantizedWeight] = {}  # kept until their part is written
        self._last_input: tuple[Tensor, Hessian] | None = None
        self._experts = {name: at for at, name in enumerate(expert_weights(self._lazy.model))}
        self._experts_passed = 0

    @torch.inference_mode()
    def run(self) -> None:
        if self.scheme.group_size and self.scheme.targets:
            self._calibrate()
        while self._unwritten:
            self._write(self._unwritten.popleft())
        self._write_small_files()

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
        part = self._part_of[name]
        self._experts_passed = self._experts.get(name, self._experts_passed)
        if part.exists():
            with open_shard(part) as file:
                packed_as = str(self._lazy.locations[name].packed_as)
                weight = read_packed(file, packed_as, self.scheme.bits)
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
        return part.exists() or all(map(self._is_ready, self._parts[part]))

    def _is_ready(self, entry: Entry) -> bool:
        """An expert that no calibration token chose never runs, and is rounded to nearest."""
        skipped = self._experts.get(entry.source, math.inf) < self._experts_passed
        return not entry.quantized or entry.source in self._calibrated or skipped

    def _write(self, part: Path) -> None:
        if not part.exists():
            tensors: dict[str, Tensor] = {}
            for entry in self._parts[part]:
                self._report(f"writing {entry.name}")
                tensors |= self._convert(entry)
            temporary = part.with_suffix(".partial")
            save_file(tensors, temporary, {"format": "pt"})
            with temporary.open("rb") as file:
                os.fsync(file.fileno())  # A resumed run trusts any part, even after a power cut.
            temporary.rename(part)
        self._on_written(part)

    def _convert(self, entry: Entry) -> dict[str, Tensor]:
        if not entry.quantized:
            return {entry.name: cast(Tensor, self._lazy.checkpoint.read(entry.source))}
        name = entry.source
        bits = self.scheme.bits
        weight = self._calibrated.pop(name, None)
        if self.scheme.is_fp8:
            weight = round_to_fp8(self._read_weight(name))
        elif weight is None:
            weight = round_to_nearest(self._read_weight(name), bits, self.scheme.group_size)
        if not weight.scale.isfinite().all():
            raise UnusableModel(
                f"The tensor {name} contains NaN or infinity.", "Submit an earlier checkpoint."
            )
        return packed_tensors(entry.name, weight, bits)

    def _read_weight(self, name: str) -> Tensor:
        tensor = self._lazy.read(name)
        if isinstance(tensor, Tensor) and tensor.is_floating_point():
            return tensor.to(device())
        raise UnusableModel(
            f"The tensor {name} contains integers, so it is already quantized.",
            "Submit the full-precision model that it was made from.",
        )

    def _write_small_files(self) -> None:
        weight_map: dict[str, str] = {}
        for part in self._parts:
            with open_shard(part) as file:
                weight_map |= dict.fromkeys(file.offset_keys(), part.name)
        size = sum(part.stat().st_size for part in self._parts)
        index = {"metadata": {"total_size": size}, "weight_map": weight_map}
        written = {SHARD_INDEX: index, **rewritten_files(self._source, self._lazy, self.scheme)}

        copied = [name for name in SMALL_FILES if name not in written]
        copied = [name for name in copied if (self._source / name).exists()]
        for name in copied:
            shutil.copyfile(self._source / name, self._out / name)
        for name, content in written.items():
            (self._out / name).write_text(json.dumps(content, indent=2))
        for name in (*copied, *written):
            self._on_written(self._out / name)
