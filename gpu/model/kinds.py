"""Decides what kind of model a checkpoint is. Its tensors count for more than `architectures`."""

from collections.abc import Collection, Mapping
from typing import Any

from transformers import CONFIG_MAPPING, PreTrainedConfig, __version__
from transformers.models.auto import modeling_auto

from domain.deployment.source import CONFIG
from domain.errors import UnusableModel
from gpu.model.mismatches import has_classifier_head
from gpu.model.wrappers import CAUSAL_LMS

_CLASSIFIERS = modeling_auto.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES
_WRAPPERS = modeling_auto.MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES
_ENCODERS = modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES
# transformers lists these among its language models, but they cannot continue a text on their own.
_OTHER_KINDS = {
    "a model that needs an image with each prompt": ("blip", "idefics", "kosmos-2"),
    "a draft model for speculative decoding": ("gemma4_assistant", "gemma4_unified_assistant"),
    "a diffusion model": ("diffusion_gemma",),
    "a bidirectional model": ("cpmant", "xlnet"),
    "an encoder-decoder model": ("prophetnet",),
    "an audio model": ("moshi", "musicgen", "musicgen_melody"),
    "an image classifier": ("shieldgemma2",),
    "a robot control model": ("pi0", "pi05"),
}
_KIND_OF_TYPE = {name: kind for kind, names in _OTHER_KINDS.items() for name in names}


def check_known_type(repo: str, fields: Mapping[str, Any]) -> None:
    model_type = fields.get("model_type")
    if isinstance(model_type, str) and model_type in CONFIG_MAPPING:
        return
    if fields.get("auto_map"):
        raise needs_own_code(repo, fields)
    if model_type is None:
        raise UnusableModel(
            f"The {CONFIG} of {repo} has no model_type.", "Save the model with save_pretrained()."
        )
    raise UnusableModel(
        f"{repo} has the model type {model_type!r}, which transformers does not know.",
        f"Check model_type in its {CONFIG}. If the family is newer than transformers "
        f"{__version__}, ask the operator to upgrade it.",
    )


def check_causal(
    repo: str, fields: Mapping[str, Any], config: PreTrainedConfig, tensors: Collection[str]
) -> None:
    """`config` is that of the model that would be served."""
    if config.model_type == "ernie4_5_vl_moe":
        raise UnusableModel(
            f"{repo} stores its text and vision experts together, and Paddock cannot split them.",
            "Submit a text-only ERNIE 4.5 model.",
        )
    known = config.model_type in CAUSAL_LMS or config.model_type in _WRAPPERS
    if fields["model_type"] in _KIND_OF_TYPE:
        kind = _KIND_OF_TYPE[fields["model_type"]]
    elif has_classifier_head(tensors) and not any("lm_head." in name for name in tensors):
        kind = "a classifier"
    elif config.is_encoder_decoder or fields.get("is_encoder_decoder"):
        kind = "an encoder-decoder model"
    elif config.model_type in _ENCODERS and not getattr(config, "is_decoder", False):
        kind = "an encoder"
    elif not known and fields.get("auto_map"):
        raise needs_own_code(repo, fields)
    elif not known:
        kind = f"a {_declared(fields)}"
    else:
        return
    raise UnusableModel(
        f"{repo} is {kind}, not a causal language model.", "Use a causal language model instead."
    )


def classifier_class(repo: str, fields: Mapping[str, Any], tensors: Collection[str]) -> str:
    native = _CLASSIFIERS.get(fields["model_type"])
    declared = _declared(fields) if fields.get("architectures") else native or _declared(fields)
    if native and native.lower() == declared.lower():
        return native
    if fields.get("auto_map"):
        raise needs_own_code(repo, fields)
    # A token classifier has the same head, so only a language model's name is overruled.
    if native and declared.endswith("ForCausalLM") and has_classifier_head(tensors):
        return native
    raise UnusableModel(
        f"{repo} is a {declared}, not a sequence classifier.", "Use a sequence classifier instead."
    )


def needs_own_code(repo: str, fields: Mapping[str, Any], reason: str = "") -> UnusableModel:
    return UnusableModel(
        f"{repo} needs its own code ({_declared(fields)}), and Paddock never runs remote code. "
        f"{reason}".strip(),
        "Submit a model whose architecture transformers supports natively.",
    )


def _declared(fields: Mapping[str, Any]) -> str:
    listed = fields.get("architectures") or fields.get("model_type")
    return str(listed[0] if isinstance(listed, list) else listed)
