"""Refuses a config that would leave part of a checkpoint's decoder out of the model."""

import re
from collections.abc import Mapping

from transformers import PreTrainedModel

from domain.deployment.source import CONFIG, Shapes
from domain.errors import UnusableModel
from gpu.model.architecture import decoder_layers
from gpu.model.locations import Location
from gpu.model.mismatches import CONFIG_REMEDY
from gpu.model.tensor_names import TensorNames

# Layers for multi-token prediction follow the last layer. They only speed up decoding.
_DRAFT_LAYERS = re.compile(r"nextn|mtp")
# Masks that old versions of transformers saved, such as GPT-2's `attn.bias`, are not learned.
_LEARNED = re.compile(r"\.weight$|(proj|norm|dense)\.bias$")
# Official checkpoints have spare tensors, as in layers that share keys. These are never spare.
_ESSENTIAL = re.compile(r"(_proj\.bias|\.q_norm\.weight|_layernorm\.weight)$")


def check_all_used(
    model: PreTrainedModel, locations: Mapping[str, Location], shapes: Shapes, strict: bool
) -> None:
    """transformers would skip these tensors, and run a different model than was trained."""
    used = {stored for location in locations.values() for stored in location.stored}
    layers = list(decoder_layers(model))
    prefix = layers[0].removesuffix("0").removeprefix("model.")
    in_layer = re.compile(rf"(?:model\.)?{re.escape(prefix)}(\d+)\.")
    settings = model.config.get_text_config().to_dict()
    has_drafts = any(value and _DRAFT_LAYERS.search(key) for key, value in settings.items())
    optional = list(model._keys_to_ignore_on_load_unexpected or ())
    names = TensorNames(model)
    for stored in shapes:
        if stored in used or not _LEARNED.search(stored):
            continue
        name = names.renamed(stored)
        layer = in_layer.match(name)
        if not layer or any(re.search(pattern, f"model.{name}") for pattern in optional):
            continue
        beyond = int(layer[1]) >= len(layers)
        if not beyond and (strict or _ESSENTIAL.search(stored)):
            raise UnusableModel(
                f"The checkpoint has the tensor {stored}, but the {type(model).__name__} "
                f"that {CONFIG} describes has no place for it.",
                CONFIG_REMEDY,
            )
        if beyond and not has_drafts:
            raise UnusableModel(
                f"The checkpoint has the tensor {stored}, "
                f"but {CONFIG} asks for only {len(layers)} layers.",
                f"Correct num_hidden_layers in {CONFIG}.",
            )
