"""Agreement between people, and between people and a judge.

Votes become one 3 x 3 table of counts per conversation. Every statistic is a function of the sum of
those tables, and its interval comes from reweighting them.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, get_args

import numpy as np
from numpy.typing import NDArray

from domain.review.results import MIN_CONVERSATIONS, Agreement, Estimate
from domain.review.review import Choice

Tables = NDArray[np.float64]  # the last two axes are in the order of CHOICES
Statistic = Callable[[Tables], NDArray[np.float64]]

CHOICES: tuple[Choice, ...] = get_args(Choice)
RESAMPLES = 2000
# One pseudo-observation that agrees and one that does not. Without them, ten unanimous pairs would
# give an interval of no width.
_PRIOR = np.stack([np.eye(3) / 3, (1 - np.eye(3)) / 6])


class VotedPair(NamedTuple):
    conversation: str
    people: Sequence[Choice]
    judge: Choice | None = None


def between_people(pairs: Iterable[VotedPair]) -> Agreement:
    """Krippendorff's alpha, which allows each pair its own voters, and any number of them."""
    tables = [(each.conversation, coincidences(each.people)) for each in pairs if each.people[1:]]
    return _agreement(tables, krippendorffs_alpha, "two votes")


def with_judge(pairs: Iterable[VotedPair]) -> Agreement:
    """Cohen's kappa against each single vote, so that it is comparable with `between_people`."""
    tables = [
        (each.conversation, np.outer(_counts(each.people), _counts([each.judge])))
        for each in pairs
        if each.people and each.judge
    ]
    return _agreement(tables, cohens_kappa, "a vote and a verdict")


def coincidences(choices: Sequence[Choice]) -> Tables:
    """Count the ordered pairs of two people's votes, weighted so that each vote counts once."""
    counts = _counts(choices)
    return (np.outer(counts, counts) - np.diag(counts)) / (len(choices) - 1)


def raw_agreement(tables: Tables) -> NDArray[np.float64]:
    return np.asarray(np.trace(tables, axis1=-2, axis2=-1) / tables.sum(axis=(-2, -1)))


def agreement_without_ties(tables: Tables) -> NDArray[np.float64]:
    return raw_agreement(tables[..., :2, :2])


def cohens_kappa(tables: Tables) -> NDArray[np.float64]:
    total = tables.sum(axis=(-2, -1))
    by_chance = (tables.sum(axis=-1) * tables.sum(axis=-2)).sum(axis=-1) / total**2
    return _beyond_chance(tables, by_chance)


def krippendorffs_alpha(tables: Tables) -> NDArray[np.float64]:
    """For nominal data: a tie is as different from a win as a loss is."""
    counts = tables.sum(axis=-1)
    total = counts.sum(axis=-1)
    by_chance = (counts * (counts - 1)).sum(axis=-1) / (total * (total - 1))
    return _beyond_chance(tables, by_chance)


def _beyond_chance(tables: Tables, by_chance: NDArray[np.float64]) -> NDArray[np.float64]:
    return (raw_agreement(tables) - by_chance) / (1 - by_chance)


def _counts(choices: Sequence[Choice]) -> NDArray[np.float64]:
    return np.array([choices.count(each) for each in CHOICES], dtype=float)


def _agreement(pairs: Sequence[tuple[str, Tables]], corrected: Statistic, needs: str) -> Agreement:
    by_conversation: dict[str, Tables] = defaultdict(lambda: np.zeros((3, 3)))
    for conversation, table in pairs:
        by_conversation[conversation] += table
    size = {"pairs": len(pairs), "conversations": len(by_conversation)}
    statistics = {
        "raw": raw_agreement,
        "without_ties": agreement_without_ties,
        "chance_corrected": corrected,
    }
    if len(by_conversation) < MIN_CONVERSATIONS:
        reason = _too_few(len(by_conversation), needs)
        return Agreement.model_validate(size | {"missing": dict.fromkeys(statistics, reason)})

    tables = np.stack([by_conversation[name] for name in sorted(by_conversation)])
    missing = _undefined(tables)
    resampled = _resample(tables, pair_weight=tables.sum() / len(pairs))
    estimates = {
        name: _estimate(statistic, tables.sum(axis=0), resampled)
        for name, statistic in statistics.items()
        if name not in missing
    }
    return Agreement.model_validate(size | estimates | {"missing": missing})


def _undefined(tables: Tables) -> dict[str, str]:
    """The figures that these votes cannot give, with the reason."""
    missing = {}
    decided = sum(bool(table[:2, :2].any()) for table in tables)
    if decided < MIN_CONVERSATIONS:
        missing["without_ties"] = _too_few(decided, "two choices of a side")
    total = tables.sum(axis=0)
    if np.count_nonzero(total.sum(axis=0) + total.sum(axis=1)) == 1:
        missing["chance_corrected"] = "every vote is the same, so chance alone would agree as often"
    return missing


def _too_few(count: int, needs: str) -> str:
    return f"needs {MIN_CONVERSATIONS} conversations with {needs}, and has {count}"


def _resample(tables: Tables, pair_weight: float) -> Tables:
    """The Bayesian bootstrap over conversations. Its seed is fixed, so results do not flicker."""
    padded = np.concatenate([tables, _PRIOR * pair_weight])
    weights = np.random.default_rng(0).dirichlet(np.ones(len(padded)), RESAMPLES) * len(padded)
    return np.tensordot(weights, padded, axes=1)


def _estimate(statistic: Statistic, observed: Tables, resampled: Tables) -> Estimate:
    value = float(statistic(observed))
    low, high = np.quantile(statistic(resampled), [0.025, 0.975])
    return Estimate(value=value, low=min(low, value), high=max(high, value))
