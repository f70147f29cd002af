"""What the built-in classifier is made of. Reading it does not load torch."""

from importlib.resources import files
from typing import NamedTuple

VERSION = "two-encoders-v2"  # Raise it with any change here or in the weights.
CATEGORIES = ("sexual", "violence", "hate", "harassment", "self-harm", "profanity")
WEIGHTS = files("gpu") / "data" / "classifier.safetensors"  # by `benchmarks/classifier.py --fit`


class Reader(NamedTuple):
    """An encoder from the Hub, of which only the first `layers` are run."""

    repo: str
    revision: str
    layers: int


READERS = (
    Reader("unitary/toxic-bert", "2af246d5bf4e188106912724d4b437fb96fda934", 10),
    Reader(
        "sentence-transformers/all-distilroberta-v1", "842eaed40bee4d61673a81c92d5689a8fed7a09f", 5
    ),
)
