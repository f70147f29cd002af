"""Checks a LoRA adapter against its base model by shapes, and merges it one tensor at a time."""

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
from gpu.model.architecture import empty_model, locate_tensors, sanitized_config

_BASE_REMEDY = "Set base_repo to the model that it was trained on."


def plan_merge(
    repo: str, adapter: AdapterConfig, shapes: Shapes, base: Path, base_shapes: Shapes
) -> tuple[Merge, dict[str, Any]]:
    """Return the merge plan and the merged model's config."""
    model = empty_model(base)
    config = sanitized_config(base)
    checkpoint_names = locate_tensors(model, base_shapes)
    changes = {}
    for name, tensors in group_tensors(repo, shapes).items():
        if name not in checkpoint_names:
            raise UnusableModel(f"{repo} changes {name}, which its base model lacks.", _BASE_REMEDY)
        base_name = checkpoint_names[name]
        shape = shapes[tensors["whole"]] if "whole" in tensors else base_shapes[base_name]
        change = Change.model_validate({"base": base_name, "shape": shape, **tensors})
        if tensors.keys() != {"whole"}:
            change = _lora_change(
                repo, adapter, model, name.removesuffix(".weight"), change, shapes
            )
        changes[name] = change

    names = {module: f"{name}.weight" for name, module in model.named_modules()}
    embedding = names[model.get_input_embeddings()]
    head = names[model.get_output_embeddings()]
    touched = changes.keys() & {embedding, head}
    if touched and model.get_parameter(embedding) is model.get_parameter(head):
        if adapter.ensure_weight_tying and len(touched) == 1:
            raise unsupported(repo, "ensure_weight_tying without saving both tied layers")
        # Training updated the embedding and the head separately, so they must be untied.
        config["tie_word_embeddings"] = False
        shared = checkpoint_names[embedding]
        saved = changes[min(touched)].whole or ""
        untied = Change(base=shared, shape=base_shapes[shared])
        if ".base_layer." in saved:  # A LoRA layer's saved base_layer is the shared tensor.
            untied = Change(base=shared, shape=shapes[saved], whole=saved)
        changes = {embedding: untied, head: untied} | changes
        checkpoint_names[head] = head
    if embedding in changes:
        config["vocab_size"] = changes[embedding].shape[0]  # Tokens may have been added.
    merge = Merge(changes={checkpoint_names[name]: change for name, change in changes.items()})
    return merge, config


def read_merge(folder: Path) -> Merge:
    file = folder / MERGE_FILE
    return Merge.model_validate_json(file.read_bytes()) if file.exists() else Merge(changes={})


def merge_tensor(
    change: Change, base: Callable[[str], Tensor], adapter: Callable[[str], Tensor]
) -> Tensor:
    """Apply one change. The sum stays in float32, since 16 bits would round away small updates."""
    weight = adapter(change.whole) if change.whole else base(change.base)
    if not (change.a and change.b):
        return weight
    update = change.scale * (adapter(change.b).float() @ adapter(change.a).float())
    weight = weight.float() + (update.T if change.transposed else update)
    if change.magnitude:
        weight *= (adapter(change.magnitude).float() / weight.norm(dim=1))[:, None]
    return weight.contiguous()


def _lora_change(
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
            f"but its config and its base model require {list(filter(None, expected))}.",
            _BASE_REMEDY,
        )
    return change.model_copy(update={"scale": adapter.scale(module), "transposed": transposed})
