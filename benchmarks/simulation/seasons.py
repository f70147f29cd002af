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
from domain.arena.standing import ELO, Standing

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


def simulate(
    truth: Floats, voters: Voters, random: Generator, battles: int | None = None
) -> tuple[list[Standing], set[int]]:
    """Run `battles` battles or, if None, retire models until the rest have reached their quota."""
    votes: list[pd.DataFrame] = []
    live = np.arange(len(truth))
    known: dict[str, Standing] = {}
    retired_early: set[str] = set()
    while True:
        pairs = Pairing([known.get(str(i)) for i in live]).draw(random, REFRESH // voters.turns)
        votes = [pd.concat([*votes, voters.vote(truth, live[pairs], random)])]
        ratings = Ratings(votes[0])
        known = {standing.name: standing for standing in ratings.standings()}
        rated = [known[str(i)] for i in live if str(i) in known]
        if battles is None:
            retired = retirements(ratings, [Contestant(standing) for standing in rated], RULES)
            retired_early |= {name for name, verdict in retired.items() if verdict.early}
            live = np.array([i for i in live if str(i) not in retired])
            done = all(s.battles >= RULES.quota for s in rated if s.name not in retired)
        else:
            done = len(votes[0]) >= battles
        if done:
            return ratings.standings(retired_early=retired_early), set(live)
