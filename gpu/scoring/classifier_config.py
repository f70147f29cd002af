"""The encoders and weights of the built-in classifiers. This module does not import torch."""

from importlib.resources import files
from importlib.resources.abc import Traversable
from typing import NamedTuple

from domain.deployment.own_models import OWN_MODELS, OwnModel

CATEGORIES = ("sexual", "violence", "hate", "harassment", "self-harm", "profanity")


class EncoderConfig(NamedTuple):
    """An encoder from the Hub, of which only the first `layers` are run."""

    model: OwnModel
    layers: int


class ClassifierConfig(NamedTuple):
    version: str  # Bump it whenever this config or the weights change.
    encoders: tuple[EncoderConfig, ...]

    @property
    def weights(self) -> Traversable:
        """Written by `benchmarks/classifier.py --fit`."""
        return files("gpu") / "data" / f"{self.version}.safetensors"


# In order of preference. The second is the fallback when the first's encoders are unavailable.
CLASSIFIERS = (
    ClassifierConfig(
        "two-encoders-v2",
        (
            EncoderConfig(OWN_MODELS["unitary/toxic-bert"], 10),
            EncoderConfig(OWN_MODELS["sentence-transformers/all-distilroberta-v1"], 5),
        ),
    ),
    ClassifierConfig(
        "mpnet-e5-v1",
        (
            EncoderConfig(OWN_MODELS["sentence-transformers/all-mpnet-base-v2"], 7),
            EncoderConfig(OWN_MODELS["intfloat/e5-small-v2"], 8),
        ),
    ),
)
