"""Chooses which two submissions battle next, favoring the most informative pairs."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from domain.arena.standing import CENTRE, ELO, Standing

# In rating points. Standings are refreshed only periodically, so without this cap a newcomer
# would be in every battle until the next refresh.
MAX_CI_HALF_WIDTH = 100
_UNIFORM_SHARE = 0.1  # of battles are drawn uniformly, so that every pair can meet


def chances(entrants: Sequence[Standing | None]) -> NDArray[np.float64]:
    """Return the probability of drawing each ordered pair. A newcomer's standing is None.

    A vote's information grows with the variance of the rating gap and the outcome's uncertainty.
    """
    count = len(entrants)
    rating = np.array([each.rating if each else CENTRE for each in entrants])
    half_width = np.array([each.ci_half_width if each else np.inf for each in entrants])
    half_width = half_width.clip(max=MAX_CI_HALF_WIDTH)
    group = np.array([each.group if each else 0 for each in entrants])

    different_groups = group != group[:, None]
    both_rated = group * group[:, None] > 0
    gap = np.where(different_groups | ~both_rated, 0, rating - rating[:, None]) / ELO
    variance = np.where(
        different_groups & both_rated,
        2 * MAX_CI_HALF_WIDTH**2,
        half_width**2 + half_width[:, None] ** 2,
    )
    off_diagonal = 1 - np.eye(count)
    information = off_diagonal * (variance + 1e-9) / np.cosh(gap / 2) ** 2
    weighted: NDArray[np.float64] = (1 - _UNIFORM_SHARE) * information / information.sum()
    return weighted + _UNIFORM_SHARE * off_diagonal / (count * (count - 1))


class Pairing:
    """Draws pairs by their `chances`. Slow to build for many entrants, but fast to sample."""

    def __init__(self, entrants: Sequence[Standing | None]) -> None:
        self._count = len(entrants)
        cumulative = chances(entrants).ravel().cumsum()
        self._cumulative = cumulative / cumulative[-1]

    def draw(self, random: np.random.Generator, battles: int = 1) -> NDArray[np.intp]:
        """Return entrant indices, shaped [battles, 2]. Either order of a pair is equally likely."""
        drawn = self._cumulative.searchsorted(random.random(battles), side="right")
        return np.column_stack(np.divmod(drawn, self._count))
