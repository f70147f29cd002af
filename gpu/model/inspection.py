"""Checks a model's config, tokenizer and tensor shapes before its weights are downloaded."""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from transformers import (
    CONFIG_MAPPING,
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
    PreTrainedConfig,
)
from transformers.models.auto import modeling_auto

from domain.chat.chat_template import derive_formatter
from domain.chat.formatter import Formatter
from domain.deployment.artifact import ModelFacts
from domain.deployment.source import CONFIG, Shapes
from domain.errors import UnusableModel, first_line
from gpu.model.adapter import read_merge
from gpu.model.architecture import check_model_size, empty_model, load_config, locate_tensors
from gpu.model.config import read_config
from gpu.model.sandbox import run_sandboxed
from gpu.model.scheme import choose_scheme
from gpu.model.tokenizer import Tokenizer


def inspect_model(repo: str, folder: Path, shapes: Shapes) -> ModelFacts:
    native = modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    architecture = _architecture(repo, folder, native, "a causal language model")
    shapes = read_merge(folder).shapes(shapes)
    with _loading(repo, CONFIG):
        check_model_size(folder, AutoModelForCausalLM, shapes)
        model = empty_model(folder)
    locate_tensors(model, shapes)
    tokenizer = _tokenizer(repo, folder)
    rows = model.get_input_embeddings().get_parameter("weight").shape[0]
    if tokenizer.base_size > rows:
        raise UnusableModel(
            f"The tokenizer of {repo} has {tokenizer.base_size} tokens, "
            f"but the model has only {rows} embeddings.",
            "Upload the tokenizer that belongs to these weights.",
        )
    # locate_tensors has checked these shapes against the checkpoint. Tied weights count once.
    parameters = sum(parameter.numel() for parameter in model.parameters())
    int8_weights = choose_scheme(model, "s0").targets
    int8_parameters = sum(model.get_parameter(name).numel() for name in int8_weights)
    return ModelFacts(
        architecture=architecture,
        num_parameters=parameters,
        context_length=context_length(model.config),
        s0_bytes=2 * parameters - int8_parameters,
        cache_bytes_per_token=_cache_bytes_per_token(model.config.get_text_config()),
        chat_formatter=_chat_formatter(repo, tokenizer),
    )


def inspect_ranker(repo: str, folder: Path, shapes: Shapes) -> ModelFacts:
    native = modeling_auto.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES
    architecture = _architecture(repo, folder, native, "a sequence classifier")
    with _loading(repo, CONFIG):
        check_model_size(folder, AutoModelForSequenceClassification, shapes)
        config = load_config(folder)
    return ModelFacts(
        architecture=architecture,
        num_parameters=sum(math.prod(shape) for shape in shapes.values()),
        context_length=context_length(config),
        chat_formatter=_chat_formatter(repo, _tokenizer(repo, folder)),
    )


def context_length(config: PreTrainedConfig) -> int | None:
    length = getattr(config.get_text_config(), "max_position_embeddings", None)
    return length if isinstance(length, int) and length > 0 else None


def _cache_bytes_per_token(config: PreTrainedConfig) -> int:
    """The KV cache size at 16 bits. A model without attention heads has no KV cache."""
    heads = getattr(config, "num_attention_heads", None)
    if not heads:
        return 0
    size = getattr(config, "head_dim", None) or config.hidden_size // heads
    key_heads = getattr(config, "num_key_value_heads", None) or heads
    return int(4 * config.num_hidden_layers * key_heads * size)


def _architecture(repo: str, folder: Path, native: Mapping[str, str], wanted: str) -> str:
    config = read_config(folder)
    model_type = str(config.get("model_type"))
    native_class = native.get(model_type)
    listed = config.get("architectures") or [native_class or model_type]
    declared = str(listed[0] if isinstance(listed, list) else listed)
    if native_class and native_class.lower() == declared.lower():
        return native_class
    if config.get("auto_map"):
        raise UnusableModel(
            f"{repo} needs its own code ({declared}), and Paddock never runs remote code.",
            "Submit a model whose architecture transformers supports natively.",
        )
    if model_type not in CONFIG_MAPPING:
        raise UnusableModel(
            f"{repo} has the model type {model_type!r}, which transformers does not know.",
            f"Check model_type in its {CONFIG}.",
        )
    raise UnusableModel(f"{repo} is a {declared}, not {wanted}.", f"Use {wanted} instead.")


def _tokenizer(repo: str, folder: Path) -> Tokenizer:
    with _loading(repo, "tokenizer"):
        return Tokenizer(folder)


def _chat_formatter(repo: str, tokenizer: Tokenizer) -> Formatter | None:
    """Derive it in our own sandbox: Jinja's hides Python objects but limits no time or memory."""

    def derive() -> str:
        formatter = derive_formatter(tokenizer.render_chat)
        return formatter.model_dump_json() if formatter else ""

    derived = run_sandboxed(derive)
    if derived is None:
        raise UnusableModel(
            f"The chat template of {repo} takes too much time or memory.", "Fix or remove it."
        )
    return Formatter.parse_json(derived) if derived else None


@contextmanager
def _loading(repo: str, part: str) -> Iterator[None]:
    """Turn any error into UnusableModel: transformers raises all kinds for a malformed file."""
    try:
        yield
    except UnusableModel as error:
        raise UnusableModel(
            f"The {part} of {repo} cannot be loaded: {error.cause}", error.remedy
        ) from error
    except Exception as error:
        raise UnusableModel(
            f"The {part} of {repo} cannot be loaded: {first_line(error)}",
            "Check that transformers loads the repo without trust_remote_code.",
        ) from error
