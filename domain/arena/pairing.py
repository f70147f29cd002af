"""Which two submissions battle next: most often those whose battle teaches most."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from domain.arena.standing import CENTRE, ELO, Standing

# Standings are refreshed only now and then. Without this cap on its margin, in points, a
# newcomer would be in every battle until then.
WIDEST = 100
_EVEN_SHARE = 0.1  # of battles, drawn evenly, so that no pair is ever left out


def chances(entrants: Sequence[Standing | None]) -> NDArray[np.float64]:
    """For each ordered pair, its chance. A newcomer has no standing.

    A vote teaches in proportion to the doubt about the gap, and to how open its outcome is.
    """
    count = len(entrants)
    rating = np.array([each.rating if each else CENTRE for each in entrants])
    margin = np.array([min(each.ci_half_width, WIDEST) if each else WIDEST for each in entrants])
    group = np.array([each.group if each else 0 for each in entrants])
    strangers = (group != group[:, None]) | (group == 0)
    gap = np.where(strangers, 0, rating - rating[:, None]) / ELO
    apart = (group != group[:, None]) & (group * group[:, None] > 0)
    doubt = np.where(apart, 2 * WIDEST**2, margin**2 + margin[:, None] ** 2)
    others = 1 - np.eye(count)
    lesson = others * (doubt + 1e-9) / np.cosh(gap / 2) ** 2
    mixed: NDArray[np.float64] = (1 - _EVEN_SHARE) * lesson / lesson.sum()
    return mixed + _EVEN_SHARE * others / (count * (count - 1))


class Pairing:
    """Draws pairs by their `chances`. It is slow to make for many entrants, and quick to ask."""

    def __init__(self, entrants: Sequence[Standing | None]) -> None:
        self._count = len(entrants)
        cumulative = chances(entrants).ravel().cumsum()
        self._cumulative = cumulative / cumulative[-1]

    def draw(self, random: np.random.Generator, battles: int = 1) -> NDArray[np.intp]:
        """[battles, 2] places among the entrants. Either order of a pair is as likely."""
        drawn = self._cumulative.searchsorted(random.random(battles), side="right")
        return np.column_stack(np.divmod(drawn, self._count))
