"""Decides what an artifact holds: its tensors' names and files, and its config."""

import math
from pathlib import Path
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from domain.deployment.source import CONFIG, TOKENIZER_CONFIG
from gpu.model.architecture import served_fields
from gpu.model.config import read_config, read_json
from gpu.model.lazy_model import LazyModel
from gpu.model.scheme import ROUND_EXPERTS, QuantizationScheme
from gpu.model.wrappers import imposed_tokenizer


class Entry(NamedTuple):
    name: str  # in the artifact
    source: str  # its name in the model if it is quantized, or else in the checkpoint
    quantized: bool
    size: int  # in weights
    stored: str  # the checkpoint's tensor that it comes from


def plan_parts(
    lazy: LazyModel, scheme: QuantizationScheme, part_weights: int
) -> dict[str, list[Entry]]:
    """Assign tensors to output files: in model order for GPTQ, otherwise in download order."""
    entries = _entries(lazy, scheme)
    if not scheme.group_size:
        downloaded = {name: at for at, name in enumerate(lazy.checkpoint.shapes)}
        entries.sort(key=lambda entry: downloaded[entry.stored])
    parts: list[list[Entry]] = []
    size = part_weights
    for entry in entries:
        if size >= part_weights:
            parts.append([])
            size = 0
        parts[-1].append(entry)
        size += entry.size
    return {
        f"model-{number:05}-of-{len(parts):05}.safetensors": part
        for number, part in enumerate(parts, start=1)
    }


def rewritten_files(
    source: Path, lazy: LazyModel, scheme: QuantizationScheme
) -> dict[str, dict[str, Any]]:
    """The JSON files that differ from the source's, by name."""
    config = _config(source, lazy, scheme)
    source_type = read_config(source)["model_type"]
    tokenizer = imposed_tokenizer(source_type)
    if tokenizer in (None, imposed_tokenizer(config["model_type"])):
        return {CONFIG: config}
    # Without its wrapper's type, Qwen3.5 would get the tokenizer that its repo wrongly names.
    settings = read_json(source / TOKENIZER_CONFIG, missing_ok=True)
    return {TOKENIZER_CONFIG: settings | {"tokenizer_class": tokenizer}, CONFIG: config}


def _config(source: Path, lazy: LazyModel, scheme: QuantizationScheme) -> dict[str, Any]:
    config = served_fields(source, lazy.checkpoint.shapes)
    if _is_wrongly_tied(lazy):
        config["tie_word_embeddings"] = False  # Otherwise vLLM would ignore the head.
    if scheme.targets:
        config["quantization_config"] = scheme.as_config()
    if scheme.rounded_on_load:
        config[ROUND_EXPERTS] = True
    return config


def _entries(lazy: LazyModel, scheme: QuantizationScheme) -> list[Entry]:
    entries: dict[str, Entry] = {}  # Tied weights are written once.
    for name, location in lazy.locations.items():
        if name in scheme.targets and location.packed_as:
            size = lazy.model.get_parameter(name).numel()
            entries[location.packed_as] = Entry(
                location.packed_as, name, True, size, location.stored[0]
            )
            continue
        for stored, exported in zip(location.stored, location.exported, strict=True):
            size = math.prod(lazy.checkpoint.shapes[stored])
            entries.setdefault(exported, Entry(exported, stored, False, size, stored))
    return list(entries.values())


def _is_wrongly_tied(lazy: LazyModel) -> bool:
    """Whether the config ties the head to the embedding, though the checkpoint's two differ."""
    if not getattr(lazy.model.config, "tie_word_embeddings", False):
        return False
    ends = (lazy.model.get_input_embeddings(), lazy.model.get_output_embeddings())
    names = [f"{name}.weight" for name, module in lazy.model.named_modules() if module in ends]
    if len({lazy.locations.get(name) for name in names} - {None}) != 2:
        return False
    first, second = (cast(Tensor, lazy.read(name)) for name in names)
    return not torch.equal(first, second.to(first.dtype))
