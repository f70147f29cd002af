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

# Keys by which a config can make transformers fetch and run code, or read files of its choice.
_CODE_KEYS = ("auto_map", "custom_pipelines", "attn_implementation", "experts_implementation")
_FILE_KEYS = ("configuration_files", "transformers_weights", "name_or_path")
_DROPPED_KEYS = (*_CODE_KEYS, *_FILE_KEYS, "quantization_config")
# transformers makes an object for each of these, even in a model without weights.
_COUNT = re.compile(r"(layers?|blocks|experts|labels|depth)$")
MAX_COUNT = 4096
MAX_BUFFER_BYTES = 2**31
_OWN_CONFIG = "Upload the config that belongs to these weights."


def plain_config(folder: Path) -> dict[str, Any]:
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
                f"{CONFIG} sets {key} to {value:,}, and the limit is {MAX_COUNT:,}.", _OWN_CONFIG
            )
        if not key.startswith("_") and key not in _DROPPED_KEYS:
            kept[key] = _sanitize(value)
    return kept


def load_config(folder: Path) -> PreTrainedConfig:
    fields = plain_config(folder)
    config: PreTrainedConfig = CONFIG_MAPPING[fields["model_type"]].from_dict(fields)
    return config


def check_proportions(folder: Path, auto_class: Any, shapes: Shapes) -> None:
    """Refuses a config that would take far more memory than its weights, without taking any."""
    with torch.device("meta"):
        model = auto_class.from_config(load_config(folder))
    wanted = sum(parameter.numel() for parameter in model.parameters())
    stored = sum(map(math.prod, shapes.values()))
    if wanted > 2 * stored + 10**8:  # A smaller gap is better told by the tensor that is missing.
        raise UnusableModel(
            f"{CONFIG} asks for {wanted:,} parameters, but its weights hold only {stored:,}.",
            _OWN_CONFIG,
        )
    if (size := sum(buffer.nbytes for buffer in model.buffers())) > MAX_BUFFER_BYTES:
        raise UnusableModel(
            f"{CONFIG} asks for {size / 1e6:,.0f} MB of tables beside the weights.",
            "Lower its context length.",
        )


def skeleton(folder: Path, attention: str | None = None) -> PreTrainedModel:
    """The model with empty parameters. Buffers that follow from the config (rope) are real."""

    def hollow(module: nn.Module, name: str, parameter: nn.Parameter) -> nn.Parameter:
        return parameter if parameter.is_meta else nn.Parameter(parameter.to("meta"), False)

    hook = register_module_parameter_registration_hook(hollow)  # type: ignore[arg-type]
    try:
        model: PreTrainedModel = AutoModelForCausalLM.from_config(
            load_config(folder), dtype=torch.float32, attn_implementation=attention
        )
    finally:
        hook.remove()
    model.eval()
    return model


def decoder_layers(model: PreTrainedModel) -> dict[str, nn.Module]:
    """The repeated blocks, by name: the longest list of modules in the model."""
    lists = [item for item in model.named_modules() if isinstance(item[1], nn.ModuleList)]
    name, layers = max(lists, key=lambda item: sum(p.numel() for p in item[1].parameters()))
    return {f"{name}.{index}": layer for index, layer in enumerate(layers)}


def locate_tensors(model: PreTrainedModel, shapes: Shapes) -> dict[str, str]:
    """For each tensor of the model, its name in a checkpoint that holds `shapes`."""
    tensors = model.state_dict(keep_vars=True)
    tied = defaultdict(list)
    for name, tensor in tensors.items():
        tied[id(tensor)].append(name)

    # transformers renames the tensors of some architectures as it loads them.
    renamings = [r for r in get_model_conversion_mapping(model) if isinstance(r, WeightRenaming)]
    stored_as = {rename_source_key(name, renamings, [])[0]: name for name in shapes}

    located = {}
    for name, tensor in tensors.items():
        # GPT-2 and other early checkpoints leave out the prefix of the base model.
        spellings = (
            spelling
            for alias in (name, *tied[id(tensor)])
            for spelling in (alias, alias.removeprefix(f"{model.base_model_prefix}."))
        )
        stored = next(
            (stored_as[spelling] for spelling in spellings if spelling in stored_as), None
        )
        if stored is None and not tensor.is_meta:
            continue
        if stored is None:
            raise UnusableModel(
                f"The checkpoint has no tensor {name}, which {type(model).__name__} needs.",
                "Upload the whole model. Mixtures of experts, whose tensors transformers "
                "merges while loading, are not supported.",
            )
        if shapes[stored] != tuple(tensor.shape):
            raise UnusableModel(
                f"The tensor {stored} has shape {list(shapes[stored])}, "
                f"but {CONFIG} asks for {list(tensor.shape)}.",
                _OWN_CONFIG,
            )
        located[name] = stored
    return located
