"""A model's structure, built from its config without any weights."""

import json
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

from domain.errors import UnusableModel
from domain.source import CONFIG, Shapes

logging.set_verbosity_error()
logging.disable_progress_bar()

# Keys by which a config can make transformers fetch and run code.
_CODE_KEYS = ("auto_map", "custom_pipelines", "attn_implementation", "experts_implementation")


def plain_config(folder: Path) -> dict[str, Any]:
    """The config, less anything that names code or a quantization scheme."""
    config = json.loads((folder / CONFIG).read_text(encoding="utf-8-sig"))
    return {
        key: value
        for key, value in config.items()
        if not key.startswith("_") and key not in (*_CODE_KEYS, "quantization_config")
    }


def load_config(folder: Path) -> PreTrainedConfig:
    fields = plain_config(folder)
    config: PreTrainedConfig = CONFIG_MAPPING[fields["model_type"]].from_dict(fields)
    return config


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
                "Upload the config that belongs to these weights.",
            )
        located[name] = stored
    return located
