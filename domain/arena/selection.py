"""Intervals that also hold for models singled out by their results. docs/ratings.md has the method.

A confidence interval holds for a model chosen before the votes. A leader, or the best of a grid,
was chosen by them and has probably been lucky; a model retired early, unlucky. A posterior does
not depend on why a model was chosen or why its battles stopped, so intervals are extended to it.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import groupby

import numpy as np
from scipy import sparse

from domain.arena.ratings import Ratings
from domain.arena.sandwich import Z
from domain.arena.shrinkage import Estimate, shrink
from domain.arena.standing import CENTRE, Retirement, Standing

LEADERS = 3


def adjusted_standings(
    ratings: Ratings,
    anchor: str | None = None,
    retired: Mapping[str, Retirement] | None = None,
    families: Mapping[str, str] | None = None,
) -> list[Standing]:
    """`ratings.standings`, with intervals that allow for selection. Nothing else differs.

    Models with the same value in `families` are variants of one model, such as a grid's points.
    """
    retired = retired or {}
    families = families or {}
    adjusted = []
    for _, members in groupby(ratings.standings(anchor), lambda each: each.group):
        group = list(members)
        names = [each.name for each in group]
        centre = np.isin(names, [anchor] if anchor in names else names)
        posterior = _posterior(ratings.estimate(names), names, families)
        # Retirement moves the mean, against which all of the group are measured.
        selected = set(names) if retired.keys() & names else _winners(names, families)
        mean, variance = posterior.relative_to(centre / centre.sum())
        for each, likely, margin in zip(group, CENTRE + mean, Z * np.sqrt(variance), strict=True):
            bounds = {}
            if each.name in selected:
                bounds["low"] = min(each.low, float(likely - margin))
            if each.name in retired and retired[each.name].early:
                bounds["high"] = max(each.high, float(likely + margin))
            adjusted.append(each.model_copy(update=bounds))
    return adjusted


def _winners(best_first: Sequence[str], families: Mapping[str, str]) -> set[str]:
    """The leaders, and the best of each model's variants."""
    variants = defaultdict(list)
    for name in best_first:
        variants[families.get(name, name)].append(name)
    return {*best_first[:LEADERS], *(each[0] for each in variants.values() if len(each) > 1)}


def _posterior(estimate: Estimate, names: Sequence[str], families: Mapping[str, str]) -> Estimate:
    """Shrink each family's variants towards each other, and then the families."""
    _, family = np.unique([families.get(name, name) for name in names], return_inverse=True)
    size = np.bincount(family)
    models = sparse.eye_array(len(names), format="csr")
    for number in np.flatnonzero(size > 1):
        estimate = shrink(estimate, models[family == number])
    family_means = sparse.csr_array((1 / size[family], (family, np.arange(len(names)))))
    return shrink(estimate, family_means)
