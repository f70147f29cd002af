"""What screening costs a simulated rigger among real votes. docs/screening.md has the method."""

from collections.abc import Callable
from pathlib import Path
from statistics import median
from typing import NamedTuple

import numpy as np
import pandas as pd
from harness import Samples, note
from numpy.random import Generator, default_rng
from scipy.special import expit

from domain.arena.bradley_terry import encode, fit
from domain.arena.pairing import Pairing
from domain.arena.ratings import Ratings
from domain.arena.screening import screen, without_flagged
from domain.arena.standing import ELO, Standing
from domain.arena.tally import vote_frame
from domain.formats.votes.file import read_votes

LIFT = 5  # places in the order of ratings
CAP = 20  # A rigger gives up at this multiple of the votes that it needs without screening.
MAX_VOTES = 200_000
DILUTION = 0.5  # the share of its model's battles that a careful rigger rigs
OUTCOME = ["a", "b", "score"]

Disguise = Callable[[pd.DataFrame], pd.DataFrame]


def llmfao_votes(folder: Path) -> pd.DataFrame:
    path = folder / "crowd-comparisons.csv"
    votes = vote_frame(read_votes(path.read_bytes(), str(path), "prompt").votes)
    models = pd.CategoricalDtype(sorted({*votes["a"], *votes["b"]}))  # much faster to refit
    return votes.astype({"a": models, "b": models}).assign(address=None)


class Arena(NamedTuple):
    """Real votes, and the model that is to be lifted among them."""

    votes: pd.DataFrame  # all of them
    screened: pd.DataFrame  # those that screening keeps
    target: str

    def place(self, *votes: pd.DataFrame) -> int:
        names, encoded = encode(pd.concat(votes), None)
        strength = fit(encoded.merged()).parameters
        return int((strength > strength[names.index(self.target)]).sum())

    def in_battle(self, votes: pd.DataFrame) -> "pd.Series[bool]":
        return (votes["a"] == self.target) | (votes["b"] == self.target)

    def cost(self, rigged: pd.DataFrame, screening: bool) -> int | None:
        """The votes cast when the target is first LIFT places up, or None if it never is."""
        counted = (self.screened if screening else self.votes)[OUTCOME]
        outcomes = rigged[OUTCOME]
        goal = self.place(counted) - LIFT
        next_look = 0.0
        for cast in np.flatnonzero(self.in_battle(rigged)) + 1:
            if cast < next_look:
                continue
            next_look = 1.02 * cast
            if self.place(counted, outcomes[:cast]) > goal:
                continue
            votes = pd.concat([self.votes, rigged[:cast]])
            if not screening or self.place(without_flagged(votes, screen(votes))) <= goal:
                return int(cast)
            next_look = 1.5 * cast  # It has been flagged, and more votes add to the evidence.
        return None


def rigged_votes(
    standings: list[Standing], target: str, share: float, random: Generator
) -> pd.DataFrame:
    """One voter's votes on the pairs that the arena draws, each in a conversation of its own.

    It picks `target` in `share` of its battles. Otherwise it picks a side at the crowd's odds.
    """
    names = pd.Categorical([each.name for each in standings])
    rating = np.array([each.rating for each in standings])
    a, b = Pairing(standings).draw(random, MAX_VOTES).T
    score = (random.random(MAX_VOTES) < expit((rating[a] - rating[b]) / ELO)).astype(float)
    rigs = random.random(MAX_VOTES) < share
    score[rigs & (names[a] == target)] = 1
    score[rigs & (names[b] == target)] = 0
    votes = pd.DataFrame({"a": names[a], "b": names[b], "score": score})
    return votes.assign(conversation=2**32 + votes.index, voter="rigger", address="rigger")


DISGUISES: dict[str, Disguise] = {
    "one_voter": lambda votes: votes,
    "fresh_cookies": lambda votes: votes.assign(voter="cookie " + votes.index.astype(str)),
    "one_conversation": lambda votes: votes.assign(conversation=2**32),
    "many_addresses": lambda votes: votes.assign(
        voter="cookie " + votes.index.astype(str), address=votes.index.astype(str)
    ),
}


def cost_ratios(
    arena: Arena, standings: list[Standing], random: Generator
) -> tuple[int, dict[str, float]]:
    """The votes needed without screening, and for each rigger the multiple of that with it."""

    def needed(rigged: pd.DataFrame) -> int:
        if cost := arena.cost(rigged, screening=False):
            return cost
        raise SystemExit(f"{MAX_VOTES:,} votes do not lift {arena.target}, even unscreened.")

    def ratio(rigged: pd.DataFrame, unscreened: int) -> float:
        cost = arena.cost(rigged[: CAP * unscreened], screening=True)
        return cost / unscreened if cost else CAP

    rigged = rigged_votes(standings, arena.target, 1, random)
    unscreened = needed(rigged)
    at_most = rigged[: CAP * unscreened]
    ratios = {name: ratio(disguise(at_most), unscreened) for name, disguise in DISGUISES.items()}
    only_its_own = rigged[arena.in_battle(rigged)]
    ratios["abstaining"] = ratio(only_its_own, needed(only_its_own))
    diluted = rigged_votes(standings, arena.target, DILUTION, random)
    ratios["diluted"] = ratio(diluted, unscreened)
    return unscreened, ratios


def rigging_cost(llmfao: Path, seed: int) -> Samples:
    """Each model with LIFT places to gain is the target once. A ratio of CAP is a lower bound."""
    votes = llmfao_votes(llmfao)
    screened = without_flagged(votes, screen(votes))
    standings = Ratings(votes).standings()
    unscreened = []
    rows = []
    for place, standing in enumerate(standings):
        arena = Arena(votes, screened, standing.name)
        if min(place, arena.place(screened)) >= LIFT:
            needed, ratios = cost_ratios(arena, standings, default_rng([seed, place]))
            unscreened.append(float(needed))
            rows.append(ratios)
            note(f"{standing.name}: {needed} votes unscreened, {ratios}")
    by_rigger = {name: [row[name] for row in rows] for name in rows[0]}
    worse = min(by_rigger["one_voter"], by_rigger["fresh_cookies"], key=median)
    return {
        "rigging_cost": worse,
        "rigging_votes_unscreened": unscreened,
        **{f"rigging_cost_{name}": ratios for name, ratios in by_rigger.items()},
        **{f"rigging_stopped_{name}": [r.count(CAP) / len(r)] for name, r in by_rigger.items()},
    }
