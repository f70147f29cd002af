"""Tests whether a source's votes favour or bury a contestant. docs/screening.md has the method.

A source shifts a contestant's log-odds, relative to a fit on other sources' votes. An honest shift
is normal, and a rigged one is extreme. The Bayes factor between the two is an e-value: the
chance that an honest source ever reaches K is at most 1/K (Ville's inequality).
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple, Self

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy import sparse, special

from domain.arena.bradley_terry import EncodedVotes, Fit, Floats, Indices, fit
from domain.arena.standing import ELO

Mask = NDArray[np.bool_]

# Standard deviations of an honest liking for a model, in log-odds.
TASTE = 50 / ELO  # a source's
CONVERSATION_TASTE = 70 / ELO  # on top of that, within one conversation
MIN_BATTLES = 8  # of one contestant from one source. Fewer are not tested.

_FOLDS = 10
_MIN_Z = 2  # Smaller deviations are far from significant, and are skipped for speed.
_SHIFTS = np.linspace(-12, 12, 97)
# Most riggers vote the same way every time, which is the first or the last shift.
_RIGGED_PRIOR = np.full(len(_SHIFTS), 0.2 / len(_SHIFTS))
_RIGGED_PRIOR[[0, -1]] += 0.4


class Deviation(NamedTuple):
    source: int
    contestant: int
    battles: int
    wins: float
    expected_wins: float
    log_e_value: float
    tests: int  # the number of contestants on which the source was tested


class _Sides(NamedTuple):
    """Votes from one contestant's point of view. A cell is one source's votes on one contestant."""

    source: Indices
    contestant: Indices
    rival: Indices
    score: Floats
    conversation: Indices
    cell: Indices

    @classmethod
    def of(cls, votes: EncodedVotes, source: Indices) -> Self:
        conversation = np.arange(len(source)) if votes.conversation is None else votes.conversation
        contestant = np.concatenate((votes.a, votes.b))
        return cls(
            source=np.tile(source, 2),
            contestant=contestant,
            rival=np.concatenate((votes.b, votes.a)),
            score=np.concatenate((votes.score, 1 - votes.score)),
            conversation=np.tile(conversation, 2),
            cell=pd.factorize(np.tile(source, 2) * votes.models + contestant)[0],
        )

    def where(self, chosen: Mask) -> "_Sides":
        sides = _Sides._make(column[chosen] for column in self)
        return sides._replace(cell=pd.factorize(sides.cell)[0])

    def per_cell(self, values: Floats | None = None) -> Floats:
        return np.bincount(self.cell, values).astype(float)

    def first_of_each_cell(self) -> Indices:
        return np.unique(self.cell, return_index=True)[1]

    def log_odds(self, strength: Floats) -> Floats:
        return strength[self.contestant] - strength[self.rival]


def deviations(votes: EncodedVotes, source: Indices, trusted: Mask) -> Iterator[Deviation]:
    """Test each source on each contestant. `source` numbers each vote's source.

    Each fold of sources is compared with the `trusted` votes of the other folds, so never with
    its own.
    """
    sides = _Sides.of(votes, source)
    battles = sides.per_cell()[sides.cell]
    weight = trusted / _design_effect(battles.reshape(2, -1).max(axis=0))
    tested = sides.where(battles >= MIN_BATTLES)
    tests = np.bincount(tested.source[tested.first_of_each_cell()])  # for each source
    for fold in np.unique(tested.source % _FOLDS):
        others = fit(replace(votes, weight=weight * (source % _FOLDS != fold)).merged())
        own = tested.where(tested.source % _FOLDS == fold)
        yield from _test(_unexpected(own, others.parameters), others, tests)


def _design_effect(battles: Floats) -> Floats:
    """A source's votes on a model share its taste, so many of them say little more than a few."""
    correlation = TASTE**2 / (TASTE**2 + 4)  # An even battle measures log-odds with variance 4.
    return 1 + (battles - 1) * correlation


def _unexpected(sides: _Sides, strength: Floats) -> _Sides:
    expected = special.expit(sides.log_odds(strength))
    residual = sides.per_cell(sides.score - expected)
    z = np.abs(residual) / np.sqrt(sides.per_cell(expected * (1 - expected)))
    return sides.where(z[sides.cell] > _MIN_Z)


def _test(sides: _Sides, others: Fit, tests: Indices) -> Iterator[Deviation]:
    if not len(sides.cell):
        return
    first = sides.first_of_each_cell()
    source = sides.source[first]
    log_odds = sides.log_odds(others.parameters)
    log_factor = _log_bayes_factor(sides, log_odds, _honest_variance(sides, others.covariance))
    yield from map(
        Deviation,
        source,
        sides.contestant[first],
        np.bincount(sides.cell),
        sides.per_cell(sides.score),
        sides.per_cell(special.expit(log_odds)),
        log_factor,
        tests[source],
    )


def _honest_variance(sides: _Sides, covariance: Floats) -> Floats:
    """The variance of each cell's shift: from the fit's uncertainty, and from taste."""
    battles = sides.per_cell()
    share = 1 / battles[sides.cell]
    shape = len(battles), len(covariance)
    # The shift is that of the contestant, less that of its average rival.
    contrast = sparse.csr_array((share, (sides.cell, sides.contestant)), shape)
    contrast -= sparse.csr_array((share, (sides.cell, sides.rival)), shape)
    uncertainty = contrast.multiply(contrast @ covariance).sum(axis=1)
    conversation_shares = sparse.csr_array((share, (sides.cell, sides.conversation)))
    taste = TASTE**2 + CONVERSATION_TASTE**2 * conversation_shares.power(2).sum(axis=1)
    variance: Floats = uncertainty + taste * contrast.power(2).sum(axis=1)
    return variance


def _log_bayes_factor(sides: _Sides, log_odds: Floats, honest_variance: Floats) -> Floats:
    """Integrate each cell's likelihood over the shift: under the rigged and the honest prior."""

    def log_likelihood(shift: float) -> Floats:
        shifted = log_odds + shift
        return sides.per_cell(sides.score * shifted - np.logaddexp(0, shifted))

    likelihoods = np.column_stack([log_likelihood(shift) for shift in _SHIFTS])
    honest_prior = special.log_softmax(-0.5 * _SHIFTS**2 / honest_variance[:, None], axis=1)
    rigged = special.logsumexp(likelihoods, axis=1, b=_RIGGED_PRIOR)
    log_factor: Floats = rigged - special.logsumexp(likelihoods + honest_prior, axis=1)
    return log_factor
