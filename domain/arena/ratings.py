"""Bradley-Terry ratings on the Elo scale, with 95% intervals. docs/ratings.md has the method.

Votes are a data frame with the columns `a`, `b` and `score` (a's share: 1, 0.5 or 0), and
optionally `weight` and `conversation`.
"""

import math
from collections.abc import Sequence

import numpy as np
import pandas as pd

from domain.arena.bradley_terry import Floats, encode, fit, groups
from domain.arena.sandwich import Sandwich
from domain.arena.shrinkage import Estimate
from domain.arena.standing import CENTRE, ELO, Standing


class Ratings:
    def __init__(self, votes: pd.DataFrame, covariate: Floats | None = None) -> None:
        self.names, self._votes = encode(votes, covariate)
        self._index = {name: index for index, name in enumerate(self.names)}
        merged = self._votes.merged()
        self._fit = fit(merged)
        self._strength = self._fit.parameters[: len(self.names)]
        self._group = groups(merged)
        self._weight = merged.per_model(merged.weight, merged.weight)
        self._sandwich = Sandwich(self._votes, self._fit)
        # Relative to the battle-weighted mean: the plain mean is as uncertain as its newest model.
        self._margins = self._sandwich.margins(self._centre_weights(self._weight), self._group)

    def standings(self, anchor: str | None = None) -> list[Standing]:
        """Return standings, best first in each group. A group's mean, or its anchor, is 1000."""
        shares = np.ones(len(self.names))
        if anchor in self._index:
            shares[self._group == self._group[self._index[anchor]]] = 0
            shares[self._index[anchor]] = 1
        centres = self._centre_weights(shares)
        rating = CENTRE + ELO * (self._strength - (centres @ self._strength)[self._group])
        margin = ELO * self._sandwich.margins(centres, self._group).robust
        low = rating - margin
        high = rating + margin
        if anchor in self._index:
            low[self._index[anchor]] = high[self._index[anchor]] = CENTRE
        battles = self._votes.per_model()
        wins = self._votes.per_model(self._votes.score, 1 - self._votes.score)
        return [
            Standing(
                name=self.names[i],
                rating=rating[i],
                low=low[i],
                high=high[i],
                ci_half_width=ELO * self._margins.robust[i],
                battles=battles[i],
                wins=wins[i],
                group=self._group[i] + 1,
            )
            for i in np.lexsort((-rating, self._group))
        ]

    def estimate(self, names: Sequence[str]) -> Estimate:
        """The joint distribution of the ratings of one whole group, in the order of `names`."""
        models = [self._index[name] for name in names]
        centre = self._weight[models] / self._weight[models].sum()
        covariance = self._fit.covariance[np.ix_(models, models)]
        with_centre = covariance @ centre
        centred = covariance - with_centre - with_centre[:, None] + centre @ with_centre
        # The sandwich's own correlations are too noisy to invert, so it only sets the variances.
        scale = ELO * self._margins.robust[models] / self._margins.naive[models]
        return Estimate(ELO * self._strength[models], centred * np.outer(scale, scale))

    def z_score(self, name: str, other: str) -> float:
        """How many standard errors `name` is above `other`. Both must be in one group."""
        i, j = self._index[name], self._index[other]
        covariance = self._fit.covariance
        variance = covariance[i, i] + covariance[j, j] - 2 * covariance[i, j]
        widening = max(self._margins.robust[k] / self._margins.naive[k] for k in (i, j))
        return float((self._strength[i] - self._strength[j]) / math.sqrt(variance) / widening)

    def weighted_battles(self, name: str) -> int:
        """The model's battle count, with each battle weighted like its vote."""
        return round(float(self._weight[self._index[name]]))

    def _centre_weights(self, shares: Floats) -> Floats:
        """For each group, the weights of the models in its centre. Each row sums to 1."""
        centres: Floats = shares * (self._group == np.unique(self._group)[:, None])
        centres /= centres.sum(axis=1, keepdims=True)
        return centres
