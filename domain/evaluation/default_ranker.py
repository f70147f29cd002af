"""The ranker that ships with Paddock. `gpu/scoring/default_ranker.py` runs it."""

from pathlib import Path

from domain.deployment.artifact import ModelFacts
from domain.deployment.own_models import OWN_MODELS
from domain.deployment.resources import Kind
from domain.deployment.source import Source
from domain.ids import content_key
from domain.submission.plan import Part

_OWNER = "paddock/"
_STEM = "chat-ranker-v"

NAME = f"{_OWNER}{_STEM}1"  # New weights need a new name: plans and artifacts are keyed by it.
ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
ACCURACY = (
    "It orders 58% (95% interval 54% to 62%) of 785 pairs of chat replies from the GRADE data set "
    "as people did; chance is 50%."
)

_FACTS = ModelFacts(architecture="PaddockRanker", num_parameters=23_300_000, context_length=None)


def is_default_ranker(repo: str) -> bool:
    """Also true for the default ranker of an earlier release."""
    return repo.startswith(_OWNER + _STEM)


def as_part() -> Part:
    encoder = OWN_MODELS[ENCODER]
    key = content_key(Kind.SOURCE, NAME, encoder.sha256)
    source = Source(repo=NAME, revision=encoder.revision, key=key, files=tuple(encoder.sha256))
    return Part(source=source, facts=_FACTS, quantization="ranker")


def packaged_weights(name: str = NAME) -> Path:
    """Written by `benchmarks/reward.py --fit`."""
    return Path(__file__).parents[2] / "gpu/data" / f"{name.removeprefix(_OWNER)}.safetensors"


def stored_weights(folder: Path) -> Path | None:
    """An artifact has its own copy, so that an upgrade changes no deployed submission."""
    return next(folder.glob(f"{_STEM}*.safetensors"), None)
