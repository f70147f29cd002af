"""Explains why a checkpoint's tensors do not fit the model that its config describes."""

import re
from collections.abc import Collection

from transformers import PreTrainedModel

from domain.deployment.source import CONFIG
from domain.errors import UnusableModel

CONFIG_REMEDY = "Upload the config that belongs to these weights."
_CLASSIFIER_HEAD = re.compile(r"(score|classifier|classification_head)\.")


def has_classifier_head(stored: Collection[str]) -> bool:
    return any(map(_CLASSIFIER_HEAD.match, stored))


def wrong_shape(stored: str, found: tuple[int, ...], wanted: tuple[int, ...]) -> UnusableModel:
    return UnusableModel(
        f"The tensor {stored} has shape {list(found)}, but {CONFIG} asks for {list(wanted)}.",
        CONFIG_REMEDY,
    )


def missing_tensor(model: PreTrainedModel, name: str, stored: Collection[str]) -> UnusableModel:
    if any(".lora_A." in other or ".base_layer." in other for other in stored):
        return UnusableModel(
            "The checkpoint was saved with a LoRA adapter still attached.",
            "Call peft's merge_and_unload() before save_pretrained(), or submit the adapter alone.",
        )
    if model.get_submodule(name.rpartition(".")[0]) is model.get_output_embeddings():
        return UnusableModel(
            f"The checkpoint has no output head ({name}), "
            f"and {CONFIG} does not tie the head to the embedding.",
            "If the model was trained with them tied, set tie_word_embeddings to true. "
            "Otherwise upload the whole model.",
        )
    return UnusableModel(
        f"The checkpoint has no tensor {name}, which {type(model).__name__} needs.",
        "Upload the whole model, and the config that belongs to it.",
    )
