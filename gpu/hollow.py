"""A model whose weights stay on disk until they are asked for."""

from collections.abc import Iterable
from pathlib import Path

import torch
from torch import Tensor, nn

from gpu.architecture import decoder_layers, locate_tensors, skeleton
from gpu.checkpoint import Checkpoint
from gpu.device import compute_dtype
from gpu.packing import Quantized


class HollowModel:
    def __init__(self, folder: Path, device: torch.device, attention: str | None = None) -> None:
        self.device, self.dtype = device, compute_dtype(device)
        self.model = skeleton(folder, attention)
        self._checkpoint = Checkpoint(folder)
        self._stored_as = locate_tensors(self.model, self._checkpoint.shapes)
        for name, buffer in list(self.model.named_buffers(remove_duplicate=False)):
            self._put(name, buffer.to(device))

    def read(self, name: str) -> Tensor | Quantized:
        return self._checkpoint.read(self._stored_as[name])

    def dense(self, name: str) -> Tensor:
        return self._checkpoint.dense(self._stored_as[name], self.device, self.dtype)

    def names(self, module: str) -> list[str]:
        return [name for name in self._stored_as if name.startswith(f"{module}.")]

    def fill(self, names: Iterable[str]) -> None:
        loaded: dict[str, Tensor] = {}  # Tied weights stay one tensor.
        for name in names:
            if (stored := self._stored_as[name]) not in loaded:
                loaded[stored] = self.dense(name)
            self._put(name, loaded[stored])

    def fill_all_but(self, modules: Iterable[str]) -> None:
        prefixes = tuple(f"{module}." for module in modules)
        self.fill(name for name in self._stored_as if not name.startswith(prefixes))

    def empty(self, names: Iterable[str]) -> None:
        for name in names:
            module, _, attribute = name.rpartition(".")
            self._put(name, getattr(self.model.get_submodule(module), attribute).to("meta"))

    def stream(self) -> None:
        """Hold each large module's weights only while it runs, so that any depth fits."""
        ends = (self.model.get_input_embeddings(), self.model.get_output_embeddings())
        large = {name: module for name, module in self.model.named_modules() if module in ends}
        large |= decoder_layers(self.model)
        self.fill_all_but(large)
        for name, module in large.items():
            names = self.names(name)
            module.register_forward_pre_hook(lambda *_, names=names: self.fill(names))
            module.register_forward_hook(lambda *_, names=names: self.empty(names))

    def _put(self, name: str, tensor: Tensor) -> None:
        path, _, attribute = name.rpartition(".")
        module = self.model.get_submodule(path)
        is_parameter = isinstance(getattr(module, attribute), nn.Parameter)
        setattr(module, attribute, nn.Parameter(tensor, False) if is_parameter else tensor)
