"""A model's structure, built from its config without any weights."""

import math
import re
from collections import defaultdict
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from transformers import CONFIG_MAPPING, AutoModelForCausalLM, PreTrainedConfig, PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightRenaming, rename_source_key
from transformers.utils import logging

from domain.deployment.source import CONFIG, Shapes
from domain.errors import UnusableModel
from gpu.model.config import read_config

logging.set_verbosity_error()
logging.disable_progress_bar()

# These config keys can make transformers download and run code, or read arbitrary files.
_CODE_KEYS = ("auto_map", "custom_pipelines", "attn_implementation", "experts_implementation")
_FILE_KEYS = ("configuration_files", "transformers_weights", "name_or_path")
_DROPPED_KEYS = (*_CODE_KEYS, *_FILE_KEYS, "quantization_config")
# transformers allocates an object per layer, expert or label, even in a model without weights.
_COUNT = re.compile(r"(layers?|blocks|experts|labels|depth)$")
MAX_COUNT = 4096
MAX_BUFFER_BYTES = 2**31
_CONFIG_REMEDY = "Upload the config that belongs to these weights."


def sanitized_config(folder: Path) -> dict[str, Any]:
    """The config without the keys that name code, a file or a quantization scheme, at any depth."""
    config: dict[str, Any] = _sanitize(read_config(folder))
    return config


def _sanitize(node: object) -> Any:
    if isinstance(node, list):
        return [_sanitize(item) for item in node]
    if not isinstance(node, dict):
        return node
    kept = {}
    for key, value in node.items():
        if _COUNT.search(key) and isinstance(value, int) and value > MAX_COUNT:
            raise UnusableModel(
                f"{CONFIG} sets {key} to {value:,}, and the limit is {MAX_COUNT:,}.", _CONFIG_REMEDY
            )
        if not key.startswith("_") and key not in _DROPPED_KEYS:
            kept[key] = _sanitize(value)
    return kept


def load_config(folder: Path) -> PreTrainedConfig:
    fields = sanitized_config(folder)
    config: PreTrainedConfig = CONFIG_MAPPING[fields["model_type"]].from_dict(fields)
    return config


def check_model_size(folder: Path, auto_class: Any, shapes: Shapes) -> None:
    """Reject a config that needs far more memory than its weights, before allocating any."""
    with torch.device("meta"):
        model = auto_class.from_config(load_config(folder))
    wanted = sum(parameter.numel() for parameter in model.parameters())
    stored = sum(map(math.prod, shapes.values()))
    if wanted > 2 * stored + 10**8:  # For a smaller gap, locate_tensors gives a better error.
        raise UnusableModel(
            f"{CONFIG} asks for {wanted:,} parameters, but its weights hold only {stored:,}.",
            _CONFIG_REMEDY,
        )
    size = sum(buffer.nbytes for buffer in model.buffers())
    if size > MAX_BUFFER_BYTES:
        raise UnusableModel(
            f"{CONFIG} asks for {size / 1e6:,.0f} MB of buffers besides the weights.",
            "Lower its context length.",
        )


def empty_model(folder: Path, attention: str | None = None) -> PreTrainedModel:
    """The model with its parameters on the meta device. Computed buffers (RoPE) are real."""

    def to_meta(module: nn.Module, name: str, parameter: nn.Parameter) -> nn.Parameter:
        return parameter if parameter.is_meta else nn.Parameter(parameter.to("meta"), False)

    hook = register_module_parameter_registration_hook(to_meta)  # type: ignore[arg-type]
    try:
        model: PreTrainedModel = AutoModelForCausalLM.from_config(
            load_config(folder), dtype=torch.float32, attn_implementation=attention
        )
    finally:
        hook.remove()
    model.eval()
    return model


def decoder_layers(model: PreTrainedModel) -> dict[str, nn.Module]:
    """The decoder layers by name, taken from the ModuleList with the most parameters."""
    lists = [item for item in model.named_modules() if isinstance(item[1], nn.ModuleList)]
    name, layers = max(lists, key=lambda item: sum(p.numel() for p in item[1].parameters()))
    return {f"{name}.{index}": layer for index, layer in enumerate(layers)}


def locate_tensors(model: PreTrainedModel, shapes: Shapes) -> dict[str, str]:
    """Map each model tensor to its name in the checkpoint, and check that the shapes match."""
    tensors = model.state_dict(keep_vars=True)
    tied = defaultdict(list)
    for name, tensor in tensors.items():
        tied[id(tensor)].append(name)

    # transformers renames the tensors of some architectures as it loads them.
    renamings = [r for r in get_model_conversion_mapping(model) if isinstance(r, WeightRenaming)]
    checkpoint_names = {rename_source_key(name, renamings, [])[0]: name for name in shapes}

    def find(aliases: list[str]) -> str | None:
        for alias in aliases:
            # GPT-2 and other early checkpoints omit the base model's prefix.
            for key in (alias, alias.removeprefix(f"{model.base_model_prefix}.")):
                if key in checkpoint_names:
                    return checkpoint_names[key]
        return None

    located = {}
    for name, tensor in tensors.items():
        stored = find([name, *tied[id(tensor)]])
        if stored is None and not tensor.is_meta:
            continue
        if stored is None:
            raise UnusableModel(
                f"The checkpoint has no tensor {name}, which {type(model).__name__} needs.",
                "Upload the whole model. Mixture-of-experts models, whose tensors transformers "
                "merges while loading, are not supported.",
            )
        if shapes[stored] != tuple(tensor.shape):
            raise UnusableModel(
                f"The tensor {stored} has shape {list(shapes[stored])}, "
                f"but {CONFIG} asks for {list(tensor.shape)}.",
                _CONFIG_REMEDY,
            )
        located[name] = stored
    return located
