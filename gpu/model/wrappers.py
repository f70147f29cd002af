"""Finds the text model inside a multimodal wrapper, such as Mistral 3, Gemma 4 or Qwen3.5."""

import json
import re
from collections.abc import Collection, Mapping
from typing import Any

from transformers import PreTrainedConfig, PreTrainedModel
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
from transformers.models.auto.tokenization_auto import (
    MODELS_WITH_INCORRECT_HUB_TOKENIZER_CLASS,
    TOKENIZER_MAPPING_NAMES,
)

CAUSAL_LMS = MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
# The text model's place in a wrapper has moved between versions of transformers.
TEXT_PREFIX = re.compile(r"((model|thinker)\.)*((language_model|text_model|llm)\.)+")
OTHER_MODALITY = re.compile(r"vision|visual|audio|image|video|projector|connector")
# On text, these differ from their text model alone, in their arithmetic or their tensor names.
_INSEPARABLE = frozenset(
    {
        *("cohere2_vision", "inkling_mm_model", "kimi_k25", "llava_onevision1_5"),
        *("minimax_m3_vl", "qianfan_ocr"),
    }
)


def text_model_type(config: PreTrainedConfig) -> str | None:
    """The type of the causal language model that can stand in for a wrapper, if there is one."""
    text = getattr(config, "text_config", None)
    if not isinstance(text, PreTrainedConfig) or config.model_type in _INSEPARABLE:
        return None
    return text.model_type if text.model_type in CAUSAL_LMS else None


def text_fields(
    fields: Mapping[str, Any], config: PreTrainedConfig, tensors: Collection[str]
) -> dict[str, Any]:
    """The config.json of a wrapper's text model. `tensors` are the names in its checkpoint."""
    text = config.get_text_config()
    # A wrapper ties the head by default, even where its checkpoint has a separate one.
    has_head = any(name.endswith("lm_head.weight") for name in tensors)
    tied_by_wrapper = getattr(config, "tie_word_embeddings", False) and not has_head
    return {
        **(fields.get("text_config") or {}),
        **json.loads(text.to_json_string()),
        "model_type": text.model_type,
        "architectures": [CAUSAL_LMS[text.model_type]],
        "dtype": fields.get("dtype") or fields.get("torch_dtype"),
        "tie_word_embeddings": bool(getattr(text, "tie_word_embeddings", False) or tied_by_wrapper),
        "eos_token_id": end_tokens(fields),
    }


def end_tokens(fields: Mapping[str, Any]) -> int | list[int] | None:
    """Those that either level of the config names. A class's default may be an ordinary token."""
    found: list[object] = []
    for level in (fields, fields.get("text_config") or {}):
        value = level.get("eos_token_id")
        found += value if isinstance(value, list) else [value]
    tokens = list(dict.fromkeys(token for token in found if isinstance(token, int)))
    return tokens[0] if len(tokens) == 1 else tokens or None


def imposed_tokenizer(model_type: str) -> str | None:
    """The class that transformers uses for this type, whichever the repo names."""
    registered = TOKENIZER_MAPPING_NAMES.get(model_type)
    overrules = model_type in MODELS_WITH_INCORRECT_HUB_TOKENIZER_CLASS
    return registered if overrules or registered == "TokenizersBackend" else None


def drop_other_modalities(model: PreTrainedModel) -> None:
    """Leave a wrapper only the parameters of its text model and its head."""
    kept = (model.get_decoder(), model.get_output_embeddings())
    text = {module for part in kept if part is not None for module in part.modules()}
    for module in model.modules():
        if module not in text:
            for name, _ in list(module.named_parameters(recurse=False)):
                setattr(module, name, None)
