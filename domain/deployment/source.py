"""Checks from a repo's file names and config whether it can be served, and selects its files."""

import re
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from pydantic import SecretStr

from domain.errors import UnusableModel
from domain.values import Value

CONFIG = "config.json"
SINGLE_SHARD = "model.safetensors"
SHARD_INDEX = "model.safetensors.index.json"
ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"
CHAT_TEMPLATE = "chat_template.jinja"
PROCESSOR_TEMPLATE = "chat_template.json"  # where multimodal models used to keep it
TOKENIZER_CONFIG = "tokenizer_config.json"
SPECIAL_TOKENS = "special_tokens_map.json"
FAST_TOKENIZER = "tokenizer.json"
TOKENIZERS = (FAST_TOKENIZER, "tokenizer.model", "vocab.json", "vocab.txt", "spiece.model")
TOKENIZER_FILES = (TOKENIZER_CONFIG, SPECIAL_TOKENS, "added_tokens.json", "merges.txt", *TOKENIZERS)
# The only files read from a repo besides its shards: never code or pickles.
SMALL_FILES = (
    CONFIG,
    "generation_config.json",
    CHAT_TEMPLATE,
    PROCESSOR_TEMPLATE,
    *TOKENIZER_FILES,
)
# Plain names only, or an index could point outside the repo.
_SHARD = re.compile(r"\w[\w.-]*\.safetensors")
# These files are read into memory whole. Gemma's vocabulary is 33 MB, and its settings 1 MB.
MAX_VOCABULARY_BYTES = 128_000_000
MAX_SETTINGS_BYTES = 16_000_000

Shapes = dict[str, tuple[int, ...]]


class Header(NamedTuple):
    """What a safetensors file says about its tensors, by name."""

    shapes: Shapes
    dtypes: dict[str, str]


class Access(Value):
    """The credentials used to read a repo."""

    token: SecretStr | None = None
    admin: bool = False  # may read folders, and use the machine's own Hub login


class Source(Value):
    """A repo or folder at a pinned revision. Sources with equal content have the same key."""

    repo: str
    revision: str
    key: str
    files: tuple[str, ...]

    @property
    def is_adapter(self) -> bool:
        return ADAPTER_CONFIG in self.files


def merged_files(adapter: Source, base: Source, template_in_config: bool) -> dict[str, Source]:
    """Where each file of the merged model comes from. Two tokenizers' files are never mixed."""
    files = dict.fromkeys(base.files, base)
    if any(name in TOKENIZERS for name in adapter.files):
        replaced = set(TOKENIZER_FILES)
        if template_in_config:  # The base's template file would override the adapter's config.
            replaced.add(CHAT_TEMPLATE)
        files = {name: base for name in base.files if name not in replaced}
        return files | dict.fromkeys(adapter.files, adapter)
    return files | {name: adapter for name in adapter.files if name not in TOKENIZER_FILES}


def model_files(repo: str, names: Collection[str]) -> tuple[str, ...]:
    """The files that make up the model. Rejects a repo without weights, config or tokenizer."""
    if SINGLE_SHARD not in names and SHARD_INDEX not in names:
        if ADAPTER_CONFIG in names and ADAPTER_WEIGHTS in names:
            own = (name for name in SMALL_FILES if name in names and name != CONFIG)
            return (ADAPTER_CONFIG, *own, ADAPTER_WEIGHTS)
        raise _without_weights(repo, names)
    if CONFIG not in names:
        raise UnusableModel(f"{repo} has no {CONFIG}.", "Save the model with save_pretrained().")
    if not any(name in names for name in TOKENIZERS):
        raise UnusableModel(
            f"{repo} has no tokenizer.", "Add it with tokenizer.save_pretrained(), and resubmit."
        )
    if SINGLE_SHARD in names:
        weights = [SINGLE_SHARD]
    else:
        weights = [SHARD_INDEX, *sorted(filter(_SHARD.fullmatch, set(names) - {ADAPTER_WEIGHTS}))]
    return (*(name for name in SMALL_FILES if name in names), *weights)


def _without_weights(repo: str, names: Collection[str]) -> UnusableModel:
    def has(*endings: str) -> bool:
        return any(name.endswith(endings) for name in names)

    if ADAPTER_CONFIG in names or ADAPTER_WEIGHTS in names:
        return UnusableModel(
            f"{repo} holds an adapter, but not both {ADAPTER_CONFIG} and {ADAPTER_WEIGHTS}.",
            "Save it again with peft's save_pretrained(), which writes safetensors.",
        )
    if has(".gguf"):
        return UnusableModel(
            f"{repo} holds only GGUF files.",
            "Submit the safetensors repo that they were made from.",
        )
    if has(".safetensors"):
        return UnusableModel(
            f"{repo} has safetensors files, but no {SINGLE_SHARD} or {SHARD_INDEX} in its root.",
            "Save the model with save_pretrained(), and submit that folder.",
        )
    if has(".bin", ".pt", ".pth", ".ckpt"):
        return UnusableModel(
            f"{repo} holds only pickled weights (.bin), which can run code when they are loaded.",
            "Convert them to safetensors: load the model and call save_pretrained().",
        )
    return UnusableModel(f"{repo} holds no model weights.", "Submit a repo with safetensors files.")


def check_size(repo: str, name: str, size: float) -> None:
    large_files = (*TOKENIZERS, "merges.txt", SHARD_INDEX)
    limit = MAX_VOCABULARY_BYTES if name in large_files else MAX_SETTINGS_BYTES
    if size > limit and not name.endswith(".safetensors"):
        raise UnusableModel(
            f"{name} of {repo} is larger than {limit / 1e6:g} MB.", "Save the model again."
        )


def shards_in_index(repo: str, index: Mapping[str, Any], names: Collection[str]) -> tuple[str, ...]:
    weight_map = index.get("weight_map")
    if not isinstance(weight_map, dict) or not weight_map:
        raise UnusableModel(f"{SHARD_INDEX} of {repo} lists no tensors.", "Save the model again.")
    shards = sorted({str(shard) for shard in weight_map.values()})
    for shard in shards:
        if not _SHARD.fullmatch(shard) or shard not in names:
            raise UnusableModel(
                f"{SHARD_INDEX} of {repo} lists {shard!r}, which is not a safetensors file in it.",
                "Upload the whole model again.",
            )
    return tuple(shards)
