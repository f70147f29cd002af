"""Reads a folder of safetensors, plain or packed, one tensor at a time."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from domain.deployment.source import (
    ADAPTER_WEIGHTS,
    SHARD_INDEX,
    SINGLE_SHARD,
    Shapes,
    shards_in_index,
)
from domain.errors import UnusableModel
from gpu.model.adapter import merged, read_merge
from gpu.model.config import read_config, read_json
from gpu.model.packing import Quantized, pack, unpack


@contextmanager
def open_shard(path: Path) -> Iterator[Any]:
    try:
        # Mapped pages would count against this process until the whole shard is closed.
        with safe_open(path, "pt", backend="pread") as shard:
            yield shard
    except SafetensorError as error:
        raise UnusableModel(f"{path.name} is damaged: {error}.", "Upload it again.") from None


@dataclass(frozen=True)
class PendingShards:
    """Shards whose headers are known, though their files may still be on their way."""

    shards: Mapping[str, Shapes]
    wait_for: Callable[[str], object]


class Checkpoint:
    """Packed layers appear under the name and shape that they had before packing.

    Where the folder has an adapter laid over it, tensors appear merged.
    """

    def __init__(self, folder: Path, arriving: PendingShards | None = None) -> None:
        config = read_config(folder)
        groups = (config.get("quantization_config") or {}).get("config_groups", {})
        self.bits: int = max((g["weights"]["num_bits"] for g in groups.values()), default=0)
        self._arriving = arriving
        shards = arriving.shards if arriving else {s: _shapes(folder / s) for s in _shards(folder)}
        self._files = {name: folder / shard for shard in shards for name in shards[shard]}
        self.shapes = {name: shape for shapes in shards.values() for name, shape in shapes.items()}
        self._adapter, self._merge = folder / ADAPTER_WEIGHTS, read_merge(folder)
        self.shapes = self._merge.shapes(self.shapes)

    def is_packed(self, name: str) -> bool:
        return f"{name}_packed" in self._files

    def read(self, name: str) -> Tensor | Quantized:
        if change := self._merge.changes.get(name):
            with open_shard(self._adapter) as adapter:
                return merged(change, self._stored_tensor, adapter.get_tensor)
        return self._stored(name)

    def _stored_tensor(self, name: str) -> Tensor:
        stored = self._stored(name)
        if isinstance(stored, Tensor) and stored.is_floating_point():
            return stored
        raise UnusableModel(f"The base's tensor {name} is quantized.", "Name another base_repo.")

    def _stored(self, name: str) -> Tensor | Quantized:
        if self._arriving:
            self._arriving.wait_for(self._files[name].name)
        with open_shard(self._files[name]) as shard:
            if self.is_packed(name):
                return read_packed(shard, name, self.bits)
            tensor: Tensor = shard.get_tensor(name)
            return tensor

    def dense(self, name: str, device: torch.device, dtype: torch.dtype) -> Tensor:
        stored = self.read(name)
        if isinstance(stored, Quantized):
            return Quantized(stored.values.to(device), stored.scale.to(device)).dequantize(dtype)
        return stored.to(device, dtype if stored.is_floating_point() else None)


def packed_tensors(name: str, weight: Quantized, bits: int) -> dict[str, Tensor]:
    return {
        f"{name}_packed": pack(weight.values, bits).cpu(),
        f"{name}_scale": weight.scale.cpu(),
        f"{name}_shape": torch.tensor(weight.values.shape),
    }


def read_packed(shard: Any, name: str, bits: int) -> Quantized:
    packed, scale, shape = (shard.get_tensor(f"{name}_{p}") for p in ("packed", "scale", "shape"))
    return Quantized(unpack(packed, bits, int(shape[1])), scale)


def _shards(folder: Path) -> tuple[str, ...]:
    if (folder / SINGLE_SHARD).exists():
        return (SINGLE_SHARD,)
    index = read_json(folder / SHARD_INDEX)
    return shards_in_index(folder.name, index, [path.name for path in folder.iterdir()])


def _shapes(path: Path) -> Shapes:
    shapes = {}
    with open_shard(path) as shard:
        for name in shard.offset_keys():
            if name.endswith(".weight_shape"):
                shapes[name.removesuffix("_shape")] = tuple(shard.get_tensor(name).tolist())
            else:
                shapes[name] = tuple(shard.get_slice(name).get_shape())
    return shapes
