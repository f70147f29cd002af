"""Ratings with the voters' taste for length taken out. docs/ratings.md has the method."""

import numpy as np
import pandas as pd

from domain.arena.bradley_terry import Floats
from domain.arena.ratings import Ratings
from domain.arena.standing import ELO, LengthEffect

LENGTHS = ["length_a", "length_b"]


class LengthControlledRatings(Ratings):
    """The ratings that the models would have if both replies were always equally long.

    A vote without both lengths is left out, because it cannot be corrected. `effect` counts those.
    """

    def __init__(self, votes: pd.DataFrame) -> None:
        lengths = votes.reindex(columns=LENGTHS).to_numpy(float, na_value=np.nan)
        known = np.isfinite(lengths).all(axis=1)
        super().__init__(votes[known], length_difference(*lengths[known].T))
        points = ELO * self._fit.parameters[-1]
        margin = ELO * self._sandwich.coefficient_margin()
        self.effect = LengthEffect(
            coefficient=points,
            low=points - margin,
            high=points + margin,
            votes=known.sum(),
            votes_without_lengths=(~known).sum(),
        )


def length_difference(a: Floats, b: Floats) -> Floats:
    """(a - b) / (a + b): 1/3 if a is twice as long, and 0 if both are empty."""
    difference: Floats = np.divide(a - b, a + b, out=np.zeros(len(a)), where=a + b > 0)
    return difference
