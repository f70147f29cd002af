"""95% margins of a Bradley-Terry fit from the sandwich estimator, clustered by conversation."""

from typing import NamedTuple

import numpy as np
from scipy import sparse, special

from domain.arena.bradley_terry import PRIOR_PRECISION, EncodedVotes, Fit, Floats, Indices

Z = float(special.ndtri(0.975))
_BLOCK = 2**15  # conversations per matrix product, sized to fit the CPU cache


class Margins(NamedTuple):
    """Half-widths of 95% intervals, in log-odds."""

    robust: Floats
    naive: Floats  # if all votes were independent, and none a tie


class _Clusters(NamedTuple):
    scatter: Floats  # the covariance of the per-conversation gradients
    # For each parameter, of the votes that bear on it:
    weight: Floats  # their total weight
    squared_weight: Floats  # the sum over conversations of their weight, squared


class Sandwich:
    def __init__(self, votes: EncodedVotes, fit: Fit) -> None:
        residual = votes.weight * (votes.score - votes.win_probability(fit.parameters))
        clusters = _clusters(votes, residual)
        self._bread = fit.covariance
        self._scatter = clusters.scatter
        self._diagonal = _row_dots(self._bread @ self._scatter, self._bread)
        # The weight of the conversation that a parameter's average vote is in.
        self._cluster_size = _ratio(clusters.squared_weight, clusters.weight)
        self._conversations = _ratio(clusters.weight, self._cluster_size)

    def margins(self, centres: Floats, group: Indices) -> Margins:
        """The margins of each model's strength minus its centre, `centres[group] @ strengths`."""
        coefficients = len(self._bread) - len(group)
        return self._margins(np.pad(centres, ((0, 0), (0, coefficients))), group, slice(len(group)))

    def coefficient_margin(self) -> float:
        no_centre = np.zeros((1, len(self._bread)))
        return float(self._margins(no_centre, np.zeros(1, np.intp), slice(-1, None)).robust[0])

    def _margins(self, centres: Floats, group: Indices, which: slice) -> Margins:
        bread = self._bread
        cross = centres @ bread

        def centred(diagonal: Floats, with_centres: Floats) -> Floats:
            """Variance of (parameter - centre), from a covariance's diagonal and `centres @` it."""
            shared = with_centres[group, np.arange(len(diagonal))[which]]
            centre_variance = _row_dots(with_centres, centres)[group]
            variance: Floats = (diagonal[which] - 2 * shared + centre_variance).clip(0)
            return variance

        total = centred(bread.diagonal(), cross)
        prior_variance = PRIOR_PRECISION * centred(_row_dots(bread, bread), cross @ bread)
        observed = centred(self._diagonal, cross @ self._scatter @ bread)
        # The variance if all votes within a conversation were identical.
        worst_case = (total - prior_variance).clip(0) * self._cluster_size[which]
        conversations = self._conversations[which]
        # Few conversations underestimate the variance: three wins out of three show none at all.
        # So one worst-case pseudo-observation is added to each variance.
        vote_variance = observed + _ratio(worst_case, conversations)
        t = special.stdtrit(conversations + 1, 0.975)
        return Margins(np.sqrt(Z**2 * prior_variance + t**2 * vote_variance), Z * np.sqrt(total))


def _clusters(votes: EncodedVotes, residual: Floats) -> _Clusters:
    conversation = votes.conversation
    if conversation is None:
        conversation = np.arange(len(residual))
    # The imaginary part carries the weights, so that one pass adds up both.
    columns = [votes.a, votes.b]
    entries = [1j * votes.weight + residual, 1j * votes.weight - residual]
    if votes.covariate is not None:
        columns.append(np.full_like(votes.a, votes.models))
        entries.append(1j * votes.weight * (votes.covariate != 0) + residual * votes.covariate)
    rows = np.tile(conversation.astype(np.int32), len(columns))
    sums = sparse.csr_array(
        (np.concatenate(entries), (rows, np.concatenate(columns, dtype=np.int32))),
        (rows.max(initial=0) + 1, votes.parameters),
    )
    gradients = sums.real
    blocks = (gradients[start : start + _BLOCK] for start in range(0, gradients.shape[0], _BLOCK))
    weights = sums.data.imag
    return _Clusters(
        scatter=np.asarray(sum((block.T @ block).toarray() for block in blocks)),
        weight=np.bincount(sums.indices, weights, votes.parameters).astype(float),
        squared_weight=np.bincount(sums.indices, weights**2, votes.parameters).astype(float),
    )


def _ratio(above: Floats, below: Floats) -> Floats:
    """0 where `below` is 0, as for a covariate that is 0 in every vote."""
    ratio: Floats = np.divide(above, below, out=np.zeros(len(above)), where=below > 0)
    return ratio


def _row_dots(one: Floats, other: Floats) -> Floats:
    dots: Floats = np.einsum("ij,ij->i", one, other)
    return dots
