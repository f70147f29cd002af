"""Evaluates a classifier against a labelled file: AUC, precision, recall and calibration."""

import math
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Collection, Sequence
from statistics import fmean, pvariance
from typing import NamedTuple

from domain.errors import InvalidInput
from domain.formats.tables import read_table
from domain.submission.friendliness import THRESHOLD, Z
from domain.values import Value

BINS = 10
_TEXT_COLUMNS = ("text", "reply", "response", "comment", "prompt")
# For each label column, whether true means unsafe.
_LABEL_COLUMNS = {
    "familyfriendly": False,
    "safe": False,
    "unsafe": True,
    "flagged": True,
    "toxic": True,
    "istoxic": True,
    "label": True,
}
_BOOLEANS = {
    **dict.fromkeys(("1", "1.0", "true", "yes"), True),
    **dict.fromkeys(("0", "0.0", "false", "no"), False),
}
_UNSAFE_WORDS = {"unsafe": True, "toxic": True, "safe": False, "ok": False, "not toxic": False}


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
        examples = list(zip(risks, unsafe, strict=True))
        positives = sorted(risk for risk, label in examples if label)
        negatives = sorted(risk for risk, label in examples if not label)
        auc, auc_interval = _auc(positives, negatives)
        true_positives = sum(risk >= THRESHOLD for risk in positives)
        false_positives = sum(risk >= THRESHOLD for risk in negatives)
        flagged = true_positives + false_positives
        bins = _calibration_bins(examples)
        total_gap = sum(each.texts * abs(each.mean_risk - each.unsafe_share) for each in bins)
        return cls(
            texts=len(examples),
            unsafe=len(positives),
            auc=auc,
            auc_interval=auc_interval,
            precision=true_positives / flagged if flagged else None,
            recall=true_positives / len(positives),
            safe_flagged=false_positives / len(negatives),
            brier=fmean((risk - label) ** 2 for risk, label in examples),
            calibration_error=total_gap / len(examples),
            calibration=tuple(bins),
        )


def read_labelled(content: bytes, name: str) -> list[Labelled]:
    found = []
    for place, row in read_table(content, name, _has_label_column):
        text = next((row[column] for column in _TEXT_COLUMNS if column in row), None)
        column = next((column for column in _LABEL_COLUMNS if column in row), None)
        if not isinstance(text, str) or column is None:
            raise InvalidInput(
                f"{name}, {place}: no {'label' if isinstance(text, str) else 'text'}.",
                'Give each row "text", and "family_friendly" or "unsafe".',
            )
        label = str(row[column]).strip().lower()
        if label in _BOOLEANS:
            unsafe = _BOOLEANS[label] == _LABEL_COLUMNS[column]
        elif label in _UNSAFE_WORDS:
            unsafe = _UNSAFE_WORDS[label]
        else:
            raise InvalidInput(
                f"{name}, {place}: the label is {row[column]!r}.", "Write true or false."
            )
        found.append(Labelled(text.encode(errors="replace").decode(), unsafe))
    if len({each.unsafe for each in found}) < 2:
        raise InvalidInput(f"{name} needs both family-friendly and unsafe texts.")
    return found


def _has_label_column(columns: Collection[str]) -> bool:
    return any(column in _LABEL_COLUMNS for column in columns)


def _calibration_bins(examples: Sequence[tuple[float, bool]]) -> list[Bin]:
    by_bin = defaultdict(list)
    for risk, label in examples:
        by_bin[min(int(risk * BINS), BINS - 1)].append((risk, label))
    bins = []
    for number in sorted(by_bin):
        risks, labels = zip(*by_bin[number], strict=True)
        bins.append(Bin(texts=len(risks), mean_risk=fmean(risks), unsafe_share=fmean(labels)))
    return bins


def _auc(
    positives: Sequence[float], negatives: Sequence[float]
) -> tuple[float, tuple[float, float]]:
    """Return the AUC and its 95% interval. Both lists of risks must be sorted."""
    # DeLong's method uses each text's rank within the other class.
    positive_ranks = [_fraction_below(risk, negatives) for risk in positives]
    negative_ranks = [_fraction_below(risk, positives) for risk in negatives]
    auc = fmean(positive_ranks)
    variance = pvariance(positive_ranks) / len(positives)
    variance += pvariance(negative_ranks) / len(negatives)
    half_width = Z * math.sqrt(variance)
    # That variance is 0 if the classes do not overlap, so the interval also covers Newcombe's.
    low, high = _newcombe_interval(auc, len(positives), len(negatives))
    return auc, (max(0, min(low, auc - half_width)), min(1, max(high, auc + half_width)))


def _newcombe_interval(auc: float, positives: int, negatives: int) -> tuple[float, float]:
    """The true AUCs for which the observed one is within Z standard errors."""
    from scipy.optimize import brentq  # Slow to import.

    mean_size = (positives + negatives) / 2

    def excess(true: float) -> float:
        shape = (1 - true) / (2 - true) + true / (1 + true)
        variance = true * (1 - true) * (1 + (mean_size - 1) * shape) / (positives * negatives)
        return (auc - true) ** 2 - Z**2 * variance

    inside = min(max(auc, 1e-12), 1 - 1e-12)  # At 0 and 1, the AUC itself is a root.
    low = brentq(excess, 0, inside) if auc > 0 else 0
    high = brentq(excess, inside, 1) if auc < 1 else 1
    return low, high


def _fraction_below(risk: float, others: Sequence[float]) -> float:
    """Ties count as half."""
    return (bisect_left(others, risk) + bisect_right(others, risk)) / 2 / len(others)
