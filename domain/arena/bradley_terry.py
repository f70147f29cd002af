"""The Bradley-Terry fit, in log-odds.

Its parameters are each model's strength and then, if the votes have a covariate, its coefficient.
A vote's features are +1 for model a, -1 for model b, and the covariate.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy import linalg, sparse, special
from scipy.sparse.csgraph import connected_components

from domain.arena.standing import ELO, PRIOR_SPREAD

Floats = NDArray[np.float64]
Indices = NDArray[np.intp]

PRIOR_PRECISION = (ELO / PRIOR_SPREAD) ** 2


@dataclass(frozen=True)
class EncodedVotes:
    a: Indices
    b: Indices
    score: Floats
    weight: Floats
    models: int
    conversation: Indices | None = None
    covariate: Floats | None = None  # between -1 and 1

    @property
    def parameters(self) -> int:
        return self.models if self.covariate is None else self.models + 1

    def per_model(self, as_a: Floats | None = None, as_b: Floats | None = None) -> Floats:
        total: Floats = np.zeros(self.models) + np.bincount(self.a, as_a, self.models)
        return total + np.bincount(self.b, as_b, self.models)

    def feature_sum(self, values: Floats) -> Floats:
        """The sum over the votes of value · features."""
        total = self.per_model(values, -values)
        return total if self.covariate is None else np.append(total, values @ self.covariate)

    def outer_sum(self, values: Floats) -> Floats:
        """The sum over the votes of value · features · featuresᵀ."""
        n = self.parameters
        between = np.bincount(self.a * n + self.b, values, n * n).reshape(n, n)
        matrix: Floats = -1.0 * (between + between.T)
        np.fill_diagonal(matrix, -matrix.sum(axis=1))
        if self.covariate is not None:
            matrix[-1] = matrix[:, -1] = self.feature_sum(values * self.covariate)
        return matrix

    def win_probability(self, parameters: Floats) -> Floats:
        log_odds = parameters[self.a] - parameters[self.b]
        if self.covariate is not None:
            log_odds += parameters[-1] * self.covariate
        probability: Floats = special.expit(log_odds)
        return probability

    def merged(self) -> "EncodedVotes":
        """Merge each pair's votes into one, with their total weight and mean score.

        Votes with a covariate differ in more than their pair, so they stay apart.
        """
        if self.covariate is not None:
            return self
        n = self.models
        swapped = self.a > self.b
        pair = np.where(swapped, self.b * n + self.a, self.a * n + self.b)
        won = np.bincount(pair, self.weight * np.where(swapped, 1 - self.score, self.score))
        played = np.bincount(pair, self.weight).astype(float)
        met = np.flatnonzero(played)
        return EncodedVotes(met // n, met % n, won[met] / played[met], played[met], n)


class Fit(NamedTuple):
    parameters: Floats
    covariance: Floats  # the inverse Hessian, which assumes independent votes


def encode(votes: pd.DataFrame, covariate: Floats | None) -> tuple[list[str], EncodedVotes]:
    """Return the models' names, and the votes with each name replaced by its index."""
    a, left = pd.factorize(votes["a"])
    b, right = pd.factorize(votes["b"])
    names = pd.Index(sorted({*left, *right}))
    return list(names), EncodedVotes(
        a=names.get_indexer(left)[a],
        b=names.get_indexer(right)[b],
        score=votes["score"].to_numpy(float),
        weight=votes["weight"].to_numpy(float) if "weight" in votes else np.ones(len(votes)),
        models=len(names),
        conversation=pd.factorize(votes["conversation"])[0] if "conversation" in votes else None,
        covariate=covariate,
    )


def fit(votes: EncodedVotes) -> Fit:
    """Find the maximum a posteriori parameters by Newton's method."""
    n = votes.models
    won = votes.weight * votes.score
    lost = votes.weight * (1 - votes.score)
    parameters = np.zeros(votes.parameters)
    parameters[:n] = np.log((votes.per_model(won, lost) + 1) / (votes.per_model(lost, won) + 1))
    identity = np.eye(votes.parameters)
    while True:
        expected = votes.win_probability(parameters)
        residual = votes.weight * (votes.score - expected)
        gradient = votes.feature_sum(residual) - PRIOR_PRECISION * parameters
        curvature = votes.weight * expected * (1 - expected)
        hessian = votes.outer_sum(curvature) + PRIOR_PRECISION * identity
        factor = linalg.cho_factor(hessian, overwrite_a=True, check_finite=False)
        step = linalg.cho_solve(factor, gradient, check_finite=False)
        if np.abs(step).max(initial=0) < 1e-3:  # The remaining error is about the step squared.
            return Fit(parameters + step, linalg.cho_solve(factor, identity, check_finite=False))
        # Damping: the Hessian changes by at most a factor of e when a vote's log-odds change by 1,
        # so this cannot overshoot.
        reach = np.ptp(step[:n]) + np.abs(step[n:]).sum()
        parameters += step * (1 if reach <= 1 else math.log1p(reach) / reach)


def groups(votes: EncodedVotes) -> Indices:
    """Label the connected components of the battle graph, numbered from the largest."""
    met = sparse.coo_array((votes.weight, (votes.a, votes.b)), (votes.models, votes.models))
    _, label = connected_components(met, directed=False)
    places: Indices = np.argsort(np.argsort(-np.bincount(label), kind="stable"))[label]
    return places
