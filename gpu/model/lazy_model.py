"""A model whose weights stay on disk until they are needed."""

from collections.abc import Iterable
from pathlib import Path

import torch
from torch import Tensor, nn

from gpu.device import compute_dtype, release_freed_memory
from gpu.model.architecture import decoder_layers, empty_model, locate_tensors
from gpu.model.checkpoint import Checkpoint, PendingShards
from gpu.model.packing import QuantizedWeight


class LazyModel:
    def __init__(
        self,
        folder: Path,
        device: torch.device,
        attention: str | None = None,
        pending: PendingShards | None = None,
    ) -> None:
        self.device = device
        self.dtype = compute_dtype(device)
        self.model = empty_model(folder, attention)
        self.checkpoint = Checkpoint(folder, pending)
        self.bits = self.checkpoint.bits
        self.checkpoint_names = locate_tensors(self.model, self.checkpoint.shapes)
        for name, buffer in list(self.model.named_buffers(remove_duplicate=False)):
            self._set_tensor(name, buffer.to(device))

    def is_packed(self, name: str) -> bool:
        return self.checkpoint.is_packed(self.checkpoint_names[name])

    def is_int8(self, name: str) -> bool:
        return self.bits == 8 and self.is_packed(name)

    def read(self, name: str) -> Tensor | QuantizedWeight:
        return self.checkpoint.read(self.checkpoint_names[name])

    def dense(self, name: str) -> Tensor:
        return self.checkpoint.dense(self.checkpoint_names[name], self.device, self.dtype)

    def tensor_names(self, module: str) -> list[str]:
        return [name for name in self.checkpoint_names if name.startswith(f"{module}.")]

    def load(self, names: Iterable[str]) -> None:
        loaded: dict[str, Tensor] = {}  # Tied weights stay one tensor.
        for name in names:
            stored = self.checkpoint_names[name]
            if stored not in loaded:
                loaded[stored] = self.dense(name)
            self._set_tensor(name, loaded[stored])

    def load_all_except(self, modules: Iterable[str]) -> None:
        prefixes = tuple(f"{module}." for module in modules)
        self.load(name for name in self.checkpoint_names if not name.startswith(prefixes))

    def unload(self, names: Iterable[str]) -> None:
        for name in names:
            module, _, attribute = name.rpartition(".")
            self._set_tensor(name, getattr(self.model.get_submodule(module), attribute).to("meta"))
        release_freed_memory()

    def stream_layers(self) -> None:
        """Load each module's weights only while it runs, so memory does not grow with depth."""
        units = {layer: self.tensor_names(layer) for layer in decoder_layers(self.model)}
        in_layers = tuple(f"{layer}." for layer in units)
        for name in self.checkpoint_names:
            if not name.startswith(in_layers):
                units.setdefault(name.rpartition(".")[0], []).append(name)
        for path, names in units.items():
            module = self.model.get_submodule(path)
            module.register_forward_pre_hook(lambda *_, names=names: self.load(names))
            module.register_forward_hook(lambda *_, names=names: self.unload(names))

    def _set_tensor(self, name: str, tensor: Tensor) -> None:
        path, _, attribute = name.rpartition(".")
        module = self.model.get_submodule(path)
        if isinstance(getattr(module, attribute), nn.Parameter):
            tensor = nn.Parameter(tensor, requires_grad=False)
        setattr(module, attribute, tensor)
