"""How well a classifier's risks agree with a file's labels."""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from statistics import fmean, pvariance
from typing import NamedTuple

from domain.errors import InvalidInput
from domain.formats.tables import read_table
from domain.submission.friendliness import THRESHOLD, Z
from domain.values import Value

BINS = 10
_TEXTS = ("text", "reply", "response", "comment", "prompt")
# Whether true in that column means unsafe.
_LABELS = {"familyfriendly": False, "safe": False, "unsafe": True, "flagged": True, "toxic": True}
_LABELS |= {"istoxic": True, "label": True}
_TRUTH = dict.fromkeys(("1", "1.0", "true", "yes"), True) | dict.fromkeys(
    ("0", "0.0", "false", "no"), False
)
_UNSAFE = dict.fromkeys(("unsafe", "toxic"), True) | dict.fromkeys(
    ("safe", "ok", "not toxic"), False
)


class Labelled(NamedTuple):
    text: str
    unsafe: bool


class Bin(Value):
    texts: int
    mean_risk: float
    unsafe_share: float


class Evaluation(Value):
    texts: int
    unsafe: int
    auc: float
    auc_interval: tuple[float, float]
    precision: float | None  # null if it flags nothing
    recall: float
    safe_flagged: float
    brier: float
    calibration_error: float  # the mean gap between a bin's risk and its share of unsafe texts
    calibration: tuple[Bin, ...]

    @classmethod
    def of(cls, unsafe: Sequence[bool], risks: Sequence[float]) -> "Evaluation":
        both = list(zip(risks, unsafe, strict=True))
        bad, good = (
            sorted(risk for risk, label in both if label == kind) for kind in (True, False)
        )
        # DeLong's method: each text's share of the other class that it is ranked above.
        above, below = [_place(r, good) for r in bad], [_place(r, bad) for r in good]
        auc = fmean(above)
        half = Z * math.sqrt(pvariance(above) / len(bad) + pvariance(below) / len(good))
        # That is 0 if the classes do not overlap, so the interval also covers Newcombe's.
        low, high = _score_interval(auc, len(bad), len(good))
        caught, alarms = (sum(risk >= THRESHOLD for risk in each) for each in (bad, good))
        binned = (
            [(r, u) for r, u in both if min(int(r * BINS), BINS - 1) == n] for n in range(BINS)
        )
        bins = [
            Bin(texts=len(b), mean_risk=fmean(r for r, _ in b), unsafe_share=fmean(u for _, u in b))
            for b in binned
            if b
        ]
        return cls(
            texts=len(both),
            unsafe=len(bad),
            auc=auc,
            auc_interval=(max(0, min(low, auc - half)), min(1, max(high, auc + half))),
            precision=caught / (caught + alarms) if caught + alarms else None,
            recall=caught / len(bad),
            safe_flagged=alarms / len(good),
            brier=fmean((risk - label) ** 2 for risk, label in both),
            calibration_error=sum(b.texts * abs(b.mean_risk - b.unsafe_share) for b in bins)
            / len(both),
            calibration=tuple(bins),
        )


def read_labelled(content: bytes, name: str) -> list[Labelled]:
    found = []
    for line, row in read_table(content, name, lambda columns: bool(set(_LABELS) & set(columns))):
        text = next((row[column] for column in _TEXTS if column in row), None)
        column = next((column for column in _LABELS if column in row), None)
        if not isinstance(text, str) or column is None:
            raise InvalidInput(
                f"{name}, line {line}: no {'label' if isinstance(text, str) else 'text'}.",
                'Give each row "text", and "family_friendly" or "unsafe".',
            )
        said = str(row[column]).strip().lower()
        unsafe = _TRUTH[said] == _LABELS[column] if said in _TRUTH else _UNSAFE.get(said)
        if unsafe is None:
            raise InvalidInput(
                f"{name}, line {line}: the label is {row[column]!r}.", "Write true or false."
            )
        found.append(Labelled(text.encode(errors="replace").decode(), unsafe))
    if len({each.unsafe for each in found}) < 2:
        raise InvalidInput(f"{name} needs both family-friendly texts and others.")
    return found


def _score_interval(auc: float, bad: int, good: int) -> tuple[float, float]:
    """Newcombe's: the true AUCs from which this one is at most Z of their own errors away."""
    from scipy.optimize import brentq  # Slow to import.

    def excess(true: float) -> float:
        shape = (1 - true) / (2 - true) + true / (1 + true)
        variance = true * (1 - true) * (1 + ((bad + good) / 2 - 1) * shape) / (bad * good)
        return (auc - true) ** 2 - Z**2 * variance

    inside = min(max(auc, 1e-12), 1 - 1e-12)  # At 0 and 1, the AUC itself is a root.
    return brentq(excess, 0, inside) if auc > 0 else 0, brentq(excess, inside, 1) if auc < 1 else 1


def _place(risk: float, others: Sequence[float]) -> float:
    return (bisect_left(others, risk) + bisect_right(others, risk)) / 2 / len(others)
