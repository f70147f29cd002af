"""Simulated voters, and a season of pairing, rating and retirement."""

from typing import NamedTuple

import numpy as np
import pandas as pd
from numpy.random import Generator
from scipy.special import expit, ndtr

from blocks.settings import Settings
from domain.arena.bradley_terry import Floats, Indices
from domain.arena.pairing import Pairing
from domain.arena.ratings import Ratings
from domain.arena.retirement import Contestant, retirements
from domain.arena.selection import adjusted_standings
from domain.arena.standing import ELO, Retirement, Standing

MODELS = 40
SPREAD = 40  # standard deviation of the true ratings
REFRESH = 400  # battles between two leaderboard runs
RULES = Settings.model_construct().retirement


class Voters(NamedTuple):
    ties: float = 0
    turns: int = 1  # votes per conversation, all on the same pair
    correlation: float = 0
    uneven: bool = False  # Most conversations are short, and a few long.

    def vote(self, truth: Floats, pairs: Indices, random: Generator) -> pd.DataFrame:
        """Draw votes. With any ties and correlation, a's expected score follows Bradley-Terry."""
        turns = random.geometric(1 / self.turns, len(pairs)) if self.uneven else self.turns
        conversation = np.arange(len(pairs)).repeat(turns)
        a, b = pairs[conversation].T
        shared_noise = random.normal(size=len(pairs))[conversation] * self.correlation**0.5
        quantile = ndtr(shared_noise + random.normal(size=len(a)) * (1 - self.correlation) ** 0.5)
        win_probability = expit((truth[a] - truth[b]) / ELO)
        band = np.minimum(self.ties / 2, np.minimum(win_probability, 1 - win_probability))
        score = 0.5 * (quantile < win_probability - band) + 0.5 * (
            quantile < win_probability + band
        )
        names = random.integers(2**62) + conversation
        return pd.DataFrame({"a": NAMES[a], "b": NAMES[b], "score": score, "conversation": names})


NAMES = pd.Categorical([str(number) for number in range(1000)])
CROWDS = {
    "plain": Voters(),
    "ties": Voters(ties=0.4),
    "correlated": Voters(turns=5, correlation=0.6),
    "ties_correlated": Voters(ties=0.4, turns=5, correlation=0.6),
    "uneven": Voters(ties=0.4, turns=5, correlation=0.6, uneven=True),
}


class Season(NamedTuple):
    """How an arena is run."""

    voters: Voters = Voters()
    battles: int | None = None  # Without it, models retire until the rest have reached their quota.
    arrival_gap: int = 0  # battles between one model's arrival and the next, after the first two
    anchor: str | None = None
    variants: int = 0  # The first so many models are one grid.


class Outcome(NamedTuple):
    standings: list[Standing]  # as the leaderboard shows them
    unadjusted: list[Standing]  # with plain confidence intervals
    deployed: set[int]


def simulate(truth: Floats, season: Season, random: Generator) -> Outcome:
    voters = season.voters
    votes = pd.DataFrame()
    known: dict[str, Standing] = {}
    retired: dict[str, Retirement] = {}
    while True:
        arrived = 2 + len(votes) // season.arrival_gap if season.arrival_gap else len(truth)
        live = np.array([i for i in range(len(truth))[:arrived] if str(i) not in retired])
        pairs = Pairing([known.get(str(i)) for i in live]).draw(random, REFRESH // voters.turns)
        votes = pd.concat([votes, voters.vote(truth, live[pairs], random)])
        ratings = Ratings(votes)
        known = {standing.name: standing for standing in ratings.standings(season.anchor)}
        rated = [known[str(i)] for i in live if str(i) in known]
        if season.battles is None:
            contestants = [Contestant(each, pinned=each.name == season.anchor) for each in rated]
            retired |= retirements(ratings, contestants, RULES)
            at_quota = all(s.battles >= RULES.quota for s in rated if s.name not in retired)
            done = at_quota and len(known) == len(truth)
        else:
            done = len(votes) >= season.battles
        if done:
            break
    grid = {str(i): "grid" for i in range(season.variants)}
    return Outcome(
        standings=adjusted_standings(ratings, season.anchor, retired, grid),
        unadjusted=list(known.values()),
        deployed={i for i in range(len(truth)) if str(i) not in retired},
    )
