"""A model whose weights stay on disk until they are asked for."""

from collections.abc import Iterable
from pathlib import Path

import torch
from torch import Tensor, nn

from gpu.device import compute_dtype, release_freed_memory
from gpu.model.architecture import decoder_layers, locate_tensors, skeleton
from gpu.model.checkpoint import Checkpoint, PendingShards
from gpu.model.packing import Quantized


class HollowModel:
    def __init__(
        self,
        folder: Path,
        device: torch.device,
        attention: str | None = None,
        arriving: PendingShards | None = None,
    ) -> None:
        self.device, self.dtype = device, compute_dtype(device)
        self.model = skeleton(folder, attention)
        self.checkpoint = Checkpoint(folder, arriving)
        self.bits = self.checkpoint.bits
        self.stored_as = locate_tensors(self.model, self.checkpoint.shapes)
        for name, buffer in list(self.model.named_buffers(remove_duplicate=False)):
            self._put(name, buffer.to(device))

    def is_packed(self, name: str) -> bool:
        return self.checkpoint.is_packed(self.stored_as[name])

    def is_s0(self, name: str) -> bool:
        return self.bits == 8 and self.is_packed(name)

    def read(self, name: str) -> Tensor | Quantized:
        return self.checkpoint.read(self.stored_as[name])

    def dense(self, name: str) -> Tensor:
        return self.checkpoint.dense(self.stored_as[name], self.device, self.dtype)

    def names(self, module: str) -> list[str]:
        return [name for name in self.stored_as if name.startswith(f"{module}.")]

    def fill(self, names: Iterable[str]) -> None:
        loaded: dict[str, Tensor] = {}  # Tied weights stay one tensor.
        for name in names:
            if (stored := self.stored_as[name]) not in loaded:
                loaded[stored] = self.dense(name)
            self._put(name, loaded[stored])

    def fill_all_but(self, modules: Iterable[str]) -> None:
        prefixes = tuple(f"{module}." for module in modules)
        self.fill(name for name in self.stored_as if not name.startswith(prefixes))

    def empty(self, names: Iterable[str]) -> None:
        for name in names:
            module, _, attribute = name.rpartition(".")
            self._put(name, getattr(self.model.get_submodule(module), attribute).to("meta"))
        release_freed_memory()

    def stream(self) -> None:
        """Hold each module's weights only while it runs, so that a model of any depth fits."""
        units = {layer: self.names(layer) for layer in decoder_layers(self.model)}
        in_layers = tuple(f"{layer}." for layer in units)
        for name in self.stored_as:
            if not name.startswith(in_layers):
                units.setdefault(name.rpartition(".")[0], []).append(name)
        for path, names in units.items():
            module = self.model.get_submodule(path)
            module.register_forward_pre_hook(lambda *_, names=names: self.fill(names))
            module.register_forward_hook(lambda *_, names=names: self.empty(names))

    def _put(self, name: str, tensor: Tensor) -> None:
        path, _, attribute = name.rpartition(".")
        module = self.model.get_submodule(path)
        is_parameter = isinstance(getattr(module, attribute), nn.Parameter)
        setattr(module, attribute, nn.Parameter(tensor, False) if is_parameter else tensor)
