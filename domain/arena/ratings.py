"""Bradley-Terry ratings on the Elo scale, with 95% intervals. docs/arena.md has the method.

Votes are a data frame with the columns `a`, `b` and `score` (a's share: 1, 0.5 or 0), and
optionally `weight` and `conversation`.
"""

import math
from collections.abc import Container
from dataclasses import dataclass

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy import linalg, sparse, special
from scipy.sparse.csgraph import connected_components

from domain.arena.standing import CENTRE, ELO, PRIOR_SPREAD, Standing

Floats = NDArray[np.float64]
Indices = NDArray[np.intp]

PRIOR_PRECISION = (ELO / PRIOR_SPREAD) ** 2
# How much early retirement underrates a model in simulation, as a fraction of its CI half-width.
EARLY_RETIREMENT_BIAS = 0.35
_BLOCK = 2**15  # conversations per matrix product, sized to fit the CPU cache


@dataclass(frozen=True)
class _Votes:
    a: Indices
    b: Indices
    score: Floats
    weight: Floats
    conversation: Indices | None
    models: int

    def per_model(self, as_a: Floats | None = None, as_b: Floats | None = None) -> Floats:
        total: Floats = np.zeros(self.models) + np.bincount(self.a, as_a, self.models)
        return total + np.bincount(self.b, as_b, self.models)

    def laplacian(self, values: Floats) -> Floats:
        """The sum of value · (e_a - e_b)(e_a - e_b)ᵀ."""
        n = self.models
        between = np.bincount(self.a * n + self.b, values, n * n).reshape(n, n)
        matrix: Floats = -1.0 * (between + between.T)
        np.fill_diagonal(matrix, -matrix.sum(axis=1))
        return matrix

    def win_probability(self, strength: Floats) -> Floats:
        probability: Floats = special.expit(strength[self.a] - strength[self.b])
        return probability

    def pairs(self) -> "_Votes":
        """Merge each pair's votes into one vote with their total weight and mean score."""
        n = self.models
        swapped = self.a > self.b
        pair = np.where(swapped, self.b * n + self.a, self.a * n + self.b)
        won = np.bincount(pair, self.weight * np.where(swapped, 1 - self.score, self.score))
        played = np.bincount(pair, self.weight).astype(float)
        met = np.flatnonzero(played)
        return _Votes(met // n, met % n, won[met] / played[met], played[met], None, n)


class Ratings:
    def __init__(self, votes: pd.DataFrame) -> None:
        self.names, self._votes = _encode(votes)
        self._index = {name: index for index, name in enumerate(self.names)}
        pairs = self._votes.pairs()
        self._strength, self._covariance = _fit(pairs)
        self._group = _groups(pairs)
        self._weight = pairs.per_model(pairs.weight, pairs.weight)
        self._scatter, self._cluster_size = _scatter(self._votes, self._strength)
        self._sandwich = _row_dots(self._covariance @ self._scatter, self._covariance)
        # Relative to the battle-weighted mean: the plain mean is as uncertain as its newest model.
        self._robust_margin, self._naive_margin = self._margins(self._centre_weights(self._weight))

    def standings(
        self, anchor: str | None = None, retired_early: Container[str] = ()
    ) -> list[Standing]:
        """Return standings, best first in each group. A group's mean, or its anchor, is 1000.

        Models in `retired_early` left the arena at a low point, so they may be underrated. That
        lowers the mean, so all others may be overrated. The intervals are widened for both.
        """
        shares = np.ones(len(self.names))
        if anchor in self._index:
            shares[self._group == self._group[self._index[anchor]]] = 0
            shares[self._index[anchor]] = 1
        centres = self._centre_weights(shares)
        rating = CENTRE + ELO * (self._strength - (centres @ self._strength)[self._group])
        margin = ELO * self._margins(centres)[0]
        retired = np.array([name in retired_early for name in self.names])
        bias = np.where(retired, EARLY_RETIREMENT_BIAS * ELO * self._robust_margin, 0)
        low = rating - margin - (centres @ bias)[self._group]
        high = rating + margin + bias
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
                ci_half_width=ELO * self._robust_margin[i],
                battles=battles[i],
                wins=wins[i],
                group=self._group[i] + 1,
            )
            for i in np.lexsort((-rating, self._group))
        ]

    def z_score(self, name: str, other: str) -> float:
        """How many standard errors `name` is above `other`. Both must be in one group."""
        i, j = self._index[name], self._index[other]
        covariance = self._covariance
        variance = covariance[i, i] + covariance[j, j] - 2 * covariance[i, j]
        widening = max(self._robust_margin[k] / self._naive_margin[k] for k in (i, j))
        return float((self._strength[i] - self._strength[j]) / math.sqrt(variance) / widening)

    def weighted_battles(self, name: str) -> int:
        """The model's battle count, with each battle weighted like its vote."""
        return round(float(self._weight[self._index[name]]))

    def _centre_weights(self, shares: Floats) -> Floats:
        """For each group, the weights of the models in its centre. Each row sums to 1."""
        centres: Floats = shares * (self._group == np.unique(self._group)[:, None])
        centres /= centres.sum(axis=1, keepdims=True)
        return centres

    def _margins(self, centres: Floats) -> tuple[Floats, Floats]:
        """Return CI half-widths: cluster-robust (sandwich), and assuming independent votes."""
        covariance = self._covariance
        cross = centres @ covariance

        def centred(diagonal: Floats, with_centres: Floats) -> Floats:
            """Variance of (model - centre), from a covariance's diagonal and `centres @` it."""
            shared = with_centres[self._group, np.arange(len(diagonal))]
            centre_variance = _row_dots(with_centres, centres)[self._group]
            variance: Floats = (diagonal - 2 * shared + centre_variance).clip(0)
            return variance

        total = centred(covariance.diagonal(), cross)
        prior_variance = PRIOR_PRECISION * centred(
            _row_dots(covariance, covariance), cross @ covariance
        )
        observed = centred(self._sandwich, cross @ self._scatter @ covariance)
        # The variance if all votes within a conversation were identical.
        worst_case = (total - prior_variance).clip(0) * self._cluster_size
        conversations = self._weight / self._cluster_size
        # Few conversations underestimate the variance: three wins out of three show none at all.
        # So one worst-case pseudo-observation is added to each variance.
        vote_variance = observed + worst_case / conversations
        z = special.ndtri(0.975)
        t = special.stdtrit(conversations + 1, 0.975)
        return np.sqrt(z**2 * prior_variance + t**2 * vote_variance), z * np.sqrt(total)


def _encode(votes: pd.DataFrame) -> tuple[list[str], _Votes]:
    a, left = pd.factorize(votes["a"])
    b, right = pd.factorize(votes["b"])
    names = pd.Index(sorted({*left, *right}))
    weight = votes["weight"].to_numpy(float) if "weight" in votes else np.ones(len(votes))
    return list(names), _Votes(
        a=names.get_indexer(left)[a],
        b=names.get_indexer(right)[b],
        score=votes["score"].to_numpy(float),
        weight=weight,
        conversation=pd.factorize(votes["conversation"])[0] if "conversation" in votes else None,
        models=len(names),
    )


def _fit(pairs: _Votes) -> tuple[Floats, Floats]:
    """Return the MAP strengths, found by Newton's method, and the inverse Hessian there."""
    won = pairs.weight * pairs.score
    lost = pairs.weight * (1 - pairs.score)
    strength = np.log((pairs.per_model(won, lost) + 1) / (pairs.per_model(lost, won) + 1))
    identity = np.eye(pairs.models)
    while True:
        expected = pairs.win_probability(strength)
        residual = pairs.weight * (pairs.score - expected)
        gradient = pairs.per_model(residual, -residual) - PRIOR_PRECISION * strength
        vote_curvature = pairs.weight * expected * (1 - expected)
        hessian = pairs.laplacian(vote_curvature) + PRIOR_PRECISION * identity
        factor = linalg.cho_factor(hessian, overwrite_a=True, check_finite=False)
        step = linalg.cho_solve(factor, gradient, check_finite=False)
        if np.abs(step).max(initial=0) < 1e-3:  # The remaining error is about the step squared.
            return strength + step, linalg.cho_solve(factor, identity, check_finite=False)
        # Damping: the Hessian changes by at most a factor of e over a gap of 1, so this cannot
        # overshoot.
        step_range = np.ptp(step)
        strength += step * (1 if step_range <= 1 else math.log1p(step_range) / step_range)


def _groups(pairs: _Votes) -> Indices:
    """Label the connected components of the battle graph, numbered from the largest."""
    met = sparse.coo_array((pairs.weight, (pairs.a, pairs.b)), (pairs.models, pairs.models))
    _, label = connected_components(met, directed=False)
    places: Indices = np.argsort(np.argsort(-np.bincount(label), kind="stable"))[label]
    return places


def _scatter(votes: _Votes, strength: Floats) -> tuple[Floats, Floats]:
    """Return the covariance of the per-conversation gradients, and each model's cluster size.

    The cluster size is the weight of the conversation that the model's average vote is in.
    """
    residual = votes.weight * (votes.score - votes.win_probability(strength))
    played = votes.per_model(votes.weight, votes.weight)
    if votes.conversation is None:
        squares = votes.weight**2
        return votes.laplacian(residual**2), votes.per_model(squares, squares) / played
    rows = np.tile(votes.conversation.astype(np.int32), 2)
    columns = np.concatenate((votes.a, votes.b), dtype=np.int32)
    # The imaginary part carries the weights, so that one pass adds up both.
    entries = np.concatenate((1j * votes.weight + residual, 1j * votes.weight - residual))
    sums = sparse.csr_array((entries, (rows, columns)), (rows.max(initial=0) + 1, votes.models))
    gradients = sums.real
    blocks = (gradients[start : start + _BLOCK] for start in range(0, gradients.shape[0], _BLOCK))
    scatter = np.asarray(sum((block.T @ block).toarray() for block in blocks))
    return scatter, np.bincount(sums.indices, sums.data.imag**2) / played


def _row_dots(one: Floats, other: Floats) -> Floats:
    dots: Floats = np.einsum("ij,ij->i", one, other)
    return dots
