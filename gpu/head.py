"""The fitted part of the built-in classifier. Reading it does not load torch."""

from importlib.resources import files

from domain.values import Value


class Head(Value):
    """Fitted by `scripts/fit_classifier.py`."""

    version: str
    encoder: str
    revision: str
    bias: float
    weights: tuple[float, ...]

    @classmethod
    def shipped(cls) -> "Head":
        return cls.model_validate_json((files("gpu") / "data" / "classifier.json").read_bytes())
