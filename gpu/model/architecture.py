"""A model's structure, built from its config without any weights."""

import math
import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from transformers import (
    CONFIG_MAPPING,
    AutoModelForCausalLM,
    AutoModelForMultimodalLM,
    PreTrainedConfig,
    PreTrainedModel,
)
from transformers.utils import logging

from domain.deployment.source import CONFIG, Shapes
from domain.errors import UnusableModel
from gpu.model.config import read_config
from gpu.model.experts import split_experts
from gpu.model.mismatches import CONFIG_REMEDY
from gpu.model.wrappers import (
    CAUSAL_LMS,
    drop_other_modalities,
    end_tokens,
    text_fields,
    text_model_type,
)

logging.set_verbosity_error()
logging.disable_progress_bar()

# These config keys can make transformers download and run code, or read arbitrary files.
_CODE_KEYS = ("auto_map", "custom_pipelines", "attn_implementation", "experts_implementation")
_FILE_KEYS = ("configuration_files", "transformers_weights", "name_or_path")
_DROPPED_KEYS = (*_CODE_KEYS, *_FILE_KEYS, "quantization_config")
_SPECIAL_FLOAT = "__float__"  # how transformers writes infinity, as in Mamba 2's time_step_limit
# transformers allocates an object per layer, expert or label, even in a model without weights.
_COUNT = re.compile(r"(layers?|blocks|experts|labels|depth)$")
MAX_COUNT = 4096
MAX_BUFFER_BYTES = 2**31
MAX_EXPERTS = 2**17  # in all layers together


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
                f"{CONFIG} sets {key} to {value:,}, and the limit is {MAX_COUNT:,}.", CONFIG_REMEDY
            )
        if key == _SPECIAL_FLOAT or not (key.startswith("_") or key in _DROPPED_KEYS):
            kept[key] = _sanitize(value)
    return kept


def load_config(folder: Path) -> PreTrainedConfig:
    return _parse(sanitized_config(folder))


def _parse(fields: Mapping[str, Any]) -> PreTrainedConfig:
    model_type = fields["model_type"]
    # A text model that was cut out of a wrapper by hand often keeps the wrapper's type.
    is_flat = "text_config" not in fields and "hidden_size" in fields
    if is_flat and f"{model_type}_text" in CAUSAL_LMS:
        model_type += "_text"
    values = PreTrainedConfig._decode_special_floats({**fields, "model_type": model_type})
    config: PreTrainedConfig = CONFIG_MAPPING[model_type].from_dict(values)
    return config


def served_fields(folder: Path, tensors: Collection[str] = ()) -> dict[str, Any]:
    """The config.json of the model that is served: for most wrappers, that of their text model."""
    fields = sanitized_config(folder)
    config = _parse(fields)
    if text_model_type(config):
        return dict(_sanitize(text_fields(fields, config, tensors)))
    if "text_config" in fields:
        fields["eos_token_id"] = end_tokens(fields)
    if config.model_type != fields["model_type"]:
        fields["model_type"] = config.model_type
    if config.model_type == "rwkv":
        fields["rescale_every"] = 0  # It would divide weights in place, which only float16 needs.
    native = CAUSAL_LMS.get(config.model_type)
    if native and str(fields.get("architectures")).lower() != str([native]).lower():
        fields["architectures"] = [native]  # vLLM chooses its code by this name.
    return fields


def served_config(folder: Path, tensors: Collection[str] = ()) -> PreTrainedConfig:
    return _parse(served_fields(folder, tensors))


def auto_class(config: PreTrainedConfig) -> Any:
    return AutoModelForCausalLM if config.model_type in CAUSAL_LMS else AutoModelForMultimodalLM


def check_model_size(config: PreTrainedConfig, builder: Any, shapes: Shapes) -> None:
    """Reject a config that needs far more memory than its weights, before allocating any."""
    with torch.device("meta"):
        model = builder.from_config(config)
    experts = sum(len(p) for name, p in model.named_parameters() if name.endswith("s.down_proj"))
    if experts > MAX_EXPERTS:
        raise UnusableModel(
            f"{CONFIG} asks for {experts:,} experts in all, and the limit is {MAX_EXPERTS:,}.",
            CONFIG_REMEDY,
        )
    wanted = sum(parameter.numel() for parameter in model.parameters())
    stored = sum(map(math.prod, shapes.values()))
    if wanted > 2 * stored + 10**8:  # For a smaller gap, locate_tensors gives a better error.
        raise UnusableModel(
            f"{CONFIG} asks for {wanted:,} parameters, but its weights hold only {stored:,}.",
            CONFIG_REMEDY,
        )
    size = sum(buffer.nbytes for buffer in model.buffers())
    if size > MAX_BUFFER_BYTES:
        raise UnusableModel(
            f"{CONFIG} asks for {size / 1e6:,.0f} MB of buffers besides the weights.",
            "Lower its context length.",
        )


def empty_model(
    folder: Path, attention: str | None = None, tensors: Collection[str] = ()
) -> PreTrainedModel:
    """The served model, with parameters on the meta device. Computed buffers (RoPE) are real."""

    def to_meta(module: nn.Module, name: str, parameter: nn.Parameter) -> nn.Parameter:
        return parameter if parameter.is_meta else nn.Parameter(parameter.to("meta"), False)

    config = served_config(folder, tensors)
    hook = register_module_parameter_registration_hook(to_meta)  # type: ignore[arg-type]
    try:
        model: PreTrainedModel = auto_class(config).from_config(
            config, dtype=torch.float32, attn_implementation=attention
        )
    finally:
        hook.remove()
    if model.config.get_text_config() is not model.config:
        drop_other_modalities(model)
    split_experts(model)
    model.eval()
    return model


def decoder_layers(model: PreTrainedModel) -> dict[str, nn.Module]:
    """The decoder layers by name, taken from the ModuleList with the most parameters."""
    lists = [item for item in model.named_modules() if isinstance(item[1], nn.ModuleList)]
    name, layers = max(lists, key=lambda item: sum(p.numel() for p in item[1].parameters()))
    return {f"{name}.{index}": layer for index, layer in enumerate(layers)}
