"""Finds each of a model's tensors in a checkpoint, and checks that the two agree."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from copy import deepcopy
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers.core_model_loading import Transpose, dot_natural_key

from domain.deployment.source import Shapes
from gpu.model.experts import expert_weight
from gpu.model.mismatches import missing_tensor, wrong_shape
from gpu.model.tensor_names import Match, TensorNames


@dataclass(frozen=True)
class ExpertSlice:
    """One expert's projection within a tensor that holds all experts."""

    expert: int
    part: int
    parts: int
    transposed: bool

    def of(self, matrix: Tensor) -> Tensor:
        return (matrix.T if self.transposed else matrix).chunk(self.parts)[self.part].contiguous()


@dataclass(frozen=True)
class Location:
    """Where a tensor of the model is in a checkpoint, and where it goes in an artifact."""

    stored: tuple[str, ...]  # Several only if transformers joins them as it loads them.
    exported: tuple[str, ...]  # their names in an artifact that keeps them as they are
    packed_as: str | None  # its name if quantized; None if transformers could not load it so
    convert: Callable[[Sequence[Tensor]], Tensor] | None = None
    slice: ExpertSlice | None = None

    @property
    def is_whole(self) -> bool:
        """Whether it is exactly one stored tensor."""
        return self.convert is None and self.slice is None


def locate_tensors(model: PreTrainedModel, shapes: Shapes) -> dict[str, Location]:
    """Locate the model's tensors, in its own order. Tied ones may share a location."""
    found = {name: (where, shape) for name, where, shape in _stored_tensors(model, shapes)}
    tensors = model.state_dict(keep_vars=True)
    tied = defaultdict(list)
    for name, tensor in tensors.items():
        tied[id(tensor)].append(name)

    located = {}
    for name, tensor in tensors.items():
        alias = next((alias for alias in (name, *tied[id(tensor)]) if alias in found), None)
        if alias is None and not tensor.is_meta:
            continue
        if alias is None:
            raise missing_tensor(model, name, shapes)
        located[name], shape = found[alias]
        if shape != tuple(tensor.shape):
            raise wrong_shape(located[name].stored[0], shape, tuple(tensor.shape))
    return located


def _stored_tensors(
    model: PreTrainedModel, shapes: Shapes
) -> Iterator[tuple[str, Location, tuple[int, ...]]]:
    """Each tensor that the checkpoint offers the model: its name, location and shape."""
    names = TensorNames(model)
    groups: dict[str, dict[str, Match]] = defaultdict(dict)
    for stored in sorted(shapes, key=dot_natural_key):
        if match := names.match(stored):
            groups[match.target][stored] = match
    # Fused experts are packed singly under their original names, so their routers must follow.
    restores_names = any(names.per_expert_layers(target) for target in names.fused.keys() & groups)
    for target, group in groups.items():
        stored, match = next(iter(group.items()))
        if target in names.fused:
            yield from _expert_slices(model, names, target, group, shapes)
        elif match.converter is None:
            name = names.original(match.exported) if restores_names else match.exported
            packed_as = name if name.endswith(".weight") else None  # The format needs this ending.
            yield target, Location((stored,), (name,), packed_as), shapes[stored]
        else:
            exported = tuple(match.exported for match in group.values())
            for name, shape in _converted_shapes(model, group, shapes).items():
                convert = partial(_convert_one, model, group, name)
                yield name, Location(tuple(group), exported, None, convert), shape


def _expert_slices(
    model: PreTrainedModel, names: TensorNames, target: str, group: dict[str, Match], shapes: Shapes
) -> Iterator[tuple[str, Location, tuple[int, ...]]]:
    fused = names.fused[target]
    stored, match = next(iter(group.items()))
    shape = shapes[stored]
    transposed = fused.transposed
    convert = None
    if match.converter and isinstance(match.converter.operations[0], Transpose):
        if shape != fused.shape:  # Some families' checkpoints come in both orientations.
            shape = (shape[0], *shape[:0:-1])
            transposed = not transposed
    elif match.converter:
        shape = _converted_shapes(model, group, shapes)[target]
        convert = partial(_convert_one, model, group, target)
    if shape != fused.shape:
        raise wrong_shape(stored, shape, fused.shape)

    exported = tuple(match.exported for match in group.values())
    layers = names.per_expert_layers(target)
    parts = len(fused.projections)
    for expert in range(shape[0]):
        for part, projection in enumerate(fused.projections):
            name = expert_weight(target, expert, projection)
            packed_as = None
            if layers:
                packed_as = names.original(expert_weight(target, expert, layers[part]))
            piece = ExpertSlice(expert, part, parts, transposed)
            location = Location(tuple(group), exported, packed_as, convert, piece)
            yield name, location, tuple(model.get_parameter(name).shape)


def _converted_shapes(model: PreTrainedModel, group: dict[str, Match], shapes: Shapes) -> Shapes:
    empty = [torch.empty(shapes[stored], device="meta") for stored in group]
    return {name: tuple(tensor.shape) for name, tensor in _convert(model, group, empty).items()}


def _convert_one(
    model: PreTrainedModel, group: dict[str, Match], name: str, tensors: Sequence[Tensor]
) -> Tensor:
    return _convert(model, group, tensors)[name]


def _convert(
    model: PreTrainedModel, group: dict[str, Match], tensors: Sequence[Tensor]
) -> dict[str, Tensor]:
    """Join, split or permute stored tensors as transformers does when it loads them."""
    first = next(iter(group.values()))
    converter = deepcopy(first.converter)
    assert converter
    for (stored, match), tensor in zip(group.items(), tensors, strict=True):
        converter.add_tensor(match.target, stored, match.pattern, tensor)  # type: ignore[arg-type]
    converted: dict[str, Tensor] = converter.convert(first.target, model=model, config=model.config)
    return converted
