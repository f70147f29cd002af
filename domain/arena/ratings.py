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

PRECISION = (ELO / PRIOR_SPREAD) ** 2
BAD_LUCK = 0.35  # of its margin: how much too low an early retiree is rated, in simulation
_BLOCK = 2**15  # conversations that stay in the processor's cache while they are multiplied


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

    def chances(self, strength: Floats) -> Floats:
        chances: Floats = special.expit(strength[self.a] - strength[self.b])
        return chances

    def pairs(self) -> "_Votes":
        """Each pair's votes as one vote, of their total weight and mean score."""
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
        self._group, self._weight = _groups(pairs), pairs.per_model(pairs.weight, pairs.weight)
        self._scatter, self._cluster_size = _scatter(self._votes, self._strength)
        self._sandwich = _row_dots(self._covariance @ self._scatter, self._covariance)
        # Against the average opponent. The plain mean is as doubtful as its newest member.
        self._steady, self._naive = self._margins(self._origins(self._weight))

    def standings(
        self, anchor: str | None = None, retired_early: Container[str] = ()
    ) -> list[Standing]:
        """Best first within each group. A group's mean is 1000, or else its anchor is.

        `retired_early` left the arena when their luck was at its worst. So they may be rated too
        low, and by lowering the mean they may lift all others.
        """
        shares = np.ones(len(self.names))
        if anchor in self._index:
            shares[self._group == self._group[self._index[anchor]]] = 0
            shares[self._index[anchor]] = 1
        origins = self._origins(shares)
        rating = CENTRE + ELO * (self._strength - (origins @ self._strength)[self._group])
        margin = ELO * self._margins(origins)[0]
        bad_luck = BAD_LUCK * ELO * self._steady * [name in retired_early for name in self.names]
        low, high = rating - margin - (origins @ bad_luck)[self._group], rating + margin + bad_luck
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
                ci_half_width=ELO * self._steady[i],
                battles=battles[i],
                wins=wins[i],
                group=self._group[i] + 1,
            )
            for i in np.lexsort((-rating, self._group))
        ]

    def lead(self, name: str, other: str) -> float:
        """By how many standard errors `name` is above `other`, which is in its group."""
        i, j, covariance = self._index[name], self._index[other], self._covariance
        variance = covariance[i, i] + covariance[j, j] - 2 * covariance[i, j]
        widening = max(self._steady[k] / self._naive[k] for k in (i, j))
        return float((self._strength[i] - self._strength[j]) / math.sqrt(variance) / widening)

    def evidence(self, name: str) -> int:
        """Its battles, each by the weight of its vote."""
        return round(float(self._weight[self._index[name]]))

    def _origins(self, shares: Floats) -> Floats:
        """For each group, the weights with which its models make up its centre."""
        origins: Floats = shares * (self._group == np.unique(self._group)[:, None])
        origins /= origins.sum(axis=1, keepdims=True)
        return origins

    def _margins(self, origins: Floats) -> tuple[Floats, Floats]:
        """Half of each interval: by the sandwich estimator, and as if votes were independent."""
        covariance, pull = self._covariance, origins @ self._covariance

        def centred(diagonal: Floats, with_origins: Floats) -> Floats:
            """Each variance after the centre is taken off, from a covariance's diagonal and its
            product with the origins."""
            shared = with_origins[self._group, np.arange(len(diagonal))]
            of_centre = _row_dots(with_origins, origins)[self._group]
            variance: Floats = (diagonal - 2 * shared + of_centre).clip(0)
            return variance

        total = centred(covariance.diagonal(), pull)
        of_prior = PRECISION * centred(_row_dots(covariance, covariance), pull @ covariance)
        observed = centred(self._sandwich, pull @ self._scatter @ covariance)
        at_worst = (total - of_prior).clip(0) * self._cluster_size  # if each votes as one
        conversations = self._weight / self._cluster_size
        # A few conversations say little about how votes vary: three wins out of three show no
        # variation at all. So one imagined conversation varies as much as one can.
        of_votes = observed + at_worst / conversations
        z, t = special.ndtri(0.975), special.stdtrit(conversations + 1, 0.975)
        return np.sqrt(z**2 * of_prior + t**2 * of_votes), z * np.sqrt(total)


def _encode(votes: pd.DataFrame) -> tuple[list[str], _Votes]:
    (a, left), (b, right) = pd.factorize(votes["a"]), pd.factorize(votes["b"])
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
    """The likeliest strengths by Newton's method, and the inverse of the curvature there."""
    won, lost = pairs.weight * pairs.score, pairs.weight * (1 - pairs.score)
    strength = np.log((pairs.per_model(won, lost) + 1) / (pairs.per_model(lost, won) + 1))
    identity = np.eye(pairs.models)
    while True:
        chances = pairs.chances(strength)
        surprise = pairs.weight * (pairs.score - chances)
        slope = pairs.per_model(surprise, -surprise) - PRECISION * strength
        curvature = pairs.laplacian(pairs.weight * chances * (1 - chances)) + PRECISION * identity
        factor = linalg.cho_factor(curvature, overwrite_a=True, check_finite=False)
        step = linalg.cho_solve(factor, slope, check_finite=False)
        longest = np.abs(step).max(initial=0)
        if longest < 1e-3:  # What is left after this step is of the order of its square.
            return strength + step, linalg.cho_solve(factor, identity, check_finite=False)
        # The curvature changes by at most a factor of e over a gap of 1, so this cannot overshoot.
        widest = np.ptp(step)
        strength += step * (1 if widest <= 1 else math.log1p(widest) / widest)


def _groups(pairs: _Votes) -> Indices:
    """Who is linked by battles, the largest group first."""
    met = sparse.coo_array((pairs.weight, (pairs.a, pairs.b)), (pairs.models, pairs.models))
    _, label = connected_components(met, directed=False)
    places: Indices = np.argsort(np.argsort(-np.bincount(label), kind="stable"))[label]
    return places


def _scatter(votes: _Votes, strength: Floats) -> tuple[Floats, Floats]:
    """The covariance of the conversations' pulls on the fit, and for each model the weight of the
    conversation that its average vote is in."""
    surprise = votes.weight * (votes.score - votes.chances(strength))
    played = votes.per_model(votes.weight, votes.weight)
    if votes.conversation is None:
        squares = votes.weight**2
        return votes.laplacian(surprise**2), votes.per_model(squares, squares) / played
    rows = np.tile(votes.conversation.astype(np.int32), 2)
    columns = np.concatenate((votes.a, votes.b), dtype=np.int32)
    # The imaginary part carries the weights, so that one pass adds up both.
    entries = np.concatenate((1j * votes.weight + surprise, 1j * votes.weight - surprise))
    sums = sparse.csr_array((entries, (rows, columns)), (rows.max(initial=0) + 1, votes.models))
    pulls = sums.real
    blocks = (pulls[start : start + _BLOCK] for start in range(0, pulls.shape[0], _BLOCK))
    scatter = np.asarray(sum((block.T @ block).toarray() for block in blocks))
    return scatter, np.bincount(sums.indices, sums.data.imag**2) / played


def _row_dots(one: Floats, other: Floats) -> Floats:
    dots: Floats = np.einsum("ij,ij->i", one, other)
    return dots
