"""Reads a folder of safetensors, plain or packed, one tensor at a time."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from domain.errors import UnusableModel
from domain.source import CONFIG, SHARD_INDEX, SINGLE_SHARD, Shapes
from gpu.packing import Quantized, unpack


@contextmanager
def open_shard(path: Path) -> Iterator[Any]:
    try:
        # Mapped pages would count against this process until the whole shard is closed.
        with safe_open(path, "pt", backend="pread") as shard:
            yield shard
    except SafetensorError as error:
        raise UnusableModel(f"{path.name} is damaged: {error}.", "Upload it again.") from None


class Checkpoint:
    """Packed layers appear under the name and shape that they had before packing."""

    def __init__(self, folder: Path) -> None:
        config = json.loads((folder / CONFIG).read_text(encoding="utf-8-sig"))
        groups = (config.get("quantization_config") or {}).get("config_groups", {})
        self._bits = max((group["weights"]["num_bits"] for group in groups.values()), default=0)
        self._files: dict[str, Path] = {}
        self.shapes: Shapes = {}
        for path in _shards(folder):
            with open_shard(path) as shard:
                for name in shard.offset_keys():
                    if name.endswith(".weight_shape"):
                        shape = shard.get_tensor(name).tolist()
                        name = name.removesuffix("_shape")
                    else:
                        shape = shard.get_slice(name).get_shape()
                    self._files[name], self.shapes[name] = path, tuple(shape)

    def read(self, name: str) -> Tensor | Quantized:
        with open_shard(self._files[name]) as shard:
            if f"{name}_packed" not in self._files:
                tensor: Tensor = shard.get_tensor(name)
                return tensor
            values = unpack(shard.get_tensor(f"{name}_packed"), self._bits, self.shapes[name][1])
            return Quantized(values, shard.get_tensor(f"{name}_scale"))

    def dense(self, name: str, device: torch.device, dtype: torch.dtype) -> Tensor:
        stored = self.read(name)
        if isinstance(stored, Quantized):
            return Quantized(stored.values.to(device), stored.scale.to(device)).dequantize(dtype)
        return stored.to(device, dtype if stored.is_floating_point() else None)


def _shards(folder: Path) -> list[Path]:
    if (folder / SINGLE_SHARD).exists():
        return [folder / SINGLE_SHARD]
    index = json.loads((folder / SHARD_INDEX).read_text(encoding="utf-8-sig"))
    return [folder / name for name in sorted(set(index["weight_map"].values()))]
