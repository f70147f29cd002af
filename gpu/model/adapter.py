"""Fits a LoRA adapter to its base by their shapes alone, and merges it a tensor at a time."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from domain.deployment.adapter import (
    MERGE_FILE,
    AdapterConfig,
    Change,
    Merge,
    group_tensors,
    unsupported,
)
from domain.deployment.source import Shapes
from domain.errors import UnusableModel
from gpu.model.architecture import locate_tensors, plain_config, skeleton

_WRONG_BASE = "Name the model that it was trained on as base_repo."


def plan_merge(
    repo: str, adapter: AdapterConfig, shapes: Shapes, base: Path, base_shapes: Shapes
) -> tuple[Merge, dict[str, Any]]:
    """How to merge, and the merged model's config."""
    model, config = skeleton(base), plain_config(base)
    stored_as = locate_tensors(model, base_shapes)
    changes = {}
    for name, tensors in group_tensors(repo, shapes).items():
        if name not in stored_as:
            raise UnusableModel(f"{repo} changes {name}, which its base lacks.", _WRONG_BASE)
        shape = shapes[tensors["whole"]] if "whole" in tensors else base_shapes[stored_as[name]]
        change = Change.model_validate({"base": stored_as[name], "shape": shape, **tensors})
        if tensors.keys() != {"whole"}:
            change = _low_rank(repo, adapter, model, name.removesuffix(".weight"), change, shapes)
        changes[name] = change

    names = {module: f"{name}.weight" for name, module in model.named_modules()}
    embedding, head = names[model.get_input_embeddings()], names[model.get_output_embeddings()]
    touched = changes.keys() & {embedding, head}
    if touched and model.get_parameter(embedding) is model.get_parameter(head):
        if adapter.ensure_weight_tying and len(touched) == 1:
            raise unsupported(repo, "ensure_weight_tying without saving both tied layers")
        # In training each had the adapter's change to itself alone, so they are no longer equal.
        config["tie_word_embeddings"] = False
        shared, saved = stored_as[embedding], changes[min(touched)].whole or ""
        twin = Change(base=shared, shape=base_shapes[shared])
        if ".base_layer." in saved:  # What lay under a LoRA layer is the tensor that both shared.
            twin = Change(base=shared, shape=shapes[saved], whole=saved)
        changes = {embedding: twin, head: twin} | changes
        stored_as[head] = head
    if embedding in changes:
        config["vocab_size"] = changes[embedding].shape[0]  # Tokens may have been added.
    return Merge(changes={stored_as[name]: change for name, change in changes.items()}), config


def read_merge(folder: Path) -> Merge:
    file = folder / MERGE_FILE
    return Merge.model_validate_json(file.read_bytes()) if file.exists() else Merge(changes={})


def merged(
    change: Change, base: Callable[[str], Tensor], adapter: Callable[[str], Tensor]
) -> Tensor:
    """A sum stays in float32: 16 bits would round much of a small update away."""
    weight = adapter(change.whole) if change.whole else base(change.base)
    if not (change.a and change.b):
        return weight
    update = change.scale * (adapter(change.b).float() @ adapter(change.a).float())
    weight = weight.float() + (update.T if change.transposed else update)
    if change.magnitude:
        weight *= (adapter(change.magnitude).float() / weight.norm(dim=1))[:, None]
    return weight.contiguous()


def _low_rank(
    repo: str,
    adapter: AdapterConfig,
    model: PreTrainedModel,
    module: str,
    change: Change,
    shapes: Shapes,
) -> Change:
    layer = model.get_submodule(module)
    transposed = isinstance(layer, (nn.Embedding, Conv1D))
    if not isinstance(layer, nn.Linear) and (adapter.use_dora or not transposed):
        kind = "DoRA" if adapter.use_dora else "LoRA"
        raise unsupported(repo, f"{kind} on the {type(layer).__name__} {module}")
    outputs, inputs = change.shape[::-1] if transposed else change.shape
    rank = adapter.rank(module)
    expected = [(rank, inputs), (outputs, rank), (outputs,) if adapter.use_dora else None]
    found = [name and shapes[name] for name in (change.a, change.b, change.magnitude)]
    if found != expected:
        raise UnusableModel(
            f"The tensors of {repo} for {module} have the shapes {list(filter(None, found))}, "
            f"but its config and its base ask for {list(filter(None, expected))}.",
            _WRONG_BASE,
        )
    return change.model_copy(update={"scale": adapter.scale(module), "transposed": transposed})
