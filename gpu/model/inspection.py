"""Tells from config, tokenizer and tensor shapes, before any weights, whether a model can work."""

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
from gpu.model.architecture import check_proportions, load_config, locate_tensors, skeleton
from gpu.model.config import read_config
from gpu.model.sandbox import confined
from gpu.model.scheme import choose_scheme
from gpu.model.tokenizer import Tokenizer


def inspect_model(repo: str, folder: Path, shapes: Shapes) -> ModelFacts:
    native = modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    architecture = _architecture(repo, folder, native, "a causal language model")
    shapes = read_merge(folder).shapes(shapes)
    with _blaming(repo, CONFIG):
        check_proportions(folder, AutoModelForCausalLM, shapes)
        model = skeleton(folder)
    locate_tensors(model, shapes)
    tokenizer = _tokenizer(repo, folder)
    rows = model.get_input_embeddings().get_parameter("weight").shape[0]
    if tokenizer.base_size > rows:
        raise UnusableModel(
            f"The tokenizer of {repo} has {tokenizer.base_size} tokens, the model only {rows}.",
            "Upload the tokenizer that belongs to these weights.",
        )
    # Each of these shapes was just found in the checkpoint, and tied weights appear once.
    parameters = sum(parameter.numel() for parameter in model.parameters())
    eight_bit = sum(
        model.get_parameter(name).numel() for name in choose_scheme(model, "s0").targets
    )
    return ModelFacts(
        architecture=architecture,
        num_parameters=parameters,
        context_length=context_length(model.config),
        s0_bytes=2 * parameters - eight_bit,
        cache_bytes_per_token=_cache_bytes_per_token(model.config.get_text_config()),
        chat_formatter=_chat_formatter(repo, tokenizer),
    )


def inspect_ranker(repo: str, folder: Path, shapes: Shapes) -> ModelFacts:
    native = modeling_auto.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES
    architecture = _architecture(repo, folder, native, "a sequence classifier")
    with _blaming(repo, CONFIG):
        check_proportions(folder, AutoModelForSequenceClassification, shapes)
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
    """Keys and values of 16 bits. A model without attention heads has none."""
    if not (heads := getattr(config, "num_attention_heads", None)):
        return 0
    size = getattr(config, "head_dim", None) or config.hidden_size // heads
    key_heads = getattr(config, "num_key_value_heads", None) or heads
    return int(4 * config.num_hidden_layers * key_heads * size)


def _architecture(repo: str, folder: Path, native: Mapping[str, str], wanted: str) -> str:
    config = read_config(folder)
    model_type = str(config.get("model_type"))
    ours = native.get(model_type)
    listed = config.get("architectures") or [ours or model_type]
    declared = str(listed[0] if isinstance(listed, list) else listed)
    if ours and ours.lower() == declared.lower():
        return ours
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
    raise UnusableModel(f"{repo} is a {declared}, not {wanted}.", f"Name {wanted} instead.")


def _tokenizer(repo: str, folder: Path) -> Tokenizer:
    with _blaming(repo, "tokenizer"):
        return Tokenizer(folder)


def _chat_formatter(repo: str, tokenizer: Tokenizer) -> Formatter | None:
    """Jinja's sandbox keeps a template from Python's objects, but not from looping or growing."""

    def derive() -> str:
        formatter = derive_formatter(tokenizer.render_chat)
        return formatter.model_dump_json() if formatter else ""

    if (derived := confined(derive)) is None:
        raise UnusableModel(
            f"The chat template of {repo} takes too much time or memory.", "Mend or remove it."
        )
    return Formatter.parse_json(derived) if derived else None


@contextmanager
def _blaming(repo: str, part: str) -> Iterator[None]:
    """transformers meets a malformed file with exceptions of every type."""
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
