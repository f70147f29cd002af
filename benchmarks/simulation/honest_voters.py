"""How many honest voters screening flags. docs/screening.md has the method."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
from harness import Samples, note
from numpy.random import Generator, default_rng
from scipy.special import expit

from domain.arena.screening import screen, without_flagged
from domain.arena.standing import ELO
from simulation.rigging import llmfao_votes
from simulation.seasons import NAMES, SPREAD

VOTERS = 300
OFFICE = 30  # of the voters share an address, and half of the variance of their tastes
MEDIAN_VOTES = 20  # per voter. They are lognormal, and one voter in twenty has over 200.
TURNS = 5  # per conversation, on average
CONVERSATION_TASTE = 70
LOOKS = 30
MODELS = (2, 5, 40)
ACTIVE_VOTES = 100


class Dropped(NamedTuple):
    voters: float
    active_voters: float  # with at least ACTIVE_VOTES
    office: float
    votes: float


def honest_votes(models: int, taste: float, random: Generator) -> pd.DataFrame:
    """Votes in order of time. Each voter, and each conversation, has a liking for each model."""
    liking = random.normal(0, taste, (VOTERS, models))
    liking[:OFFICE] = (liking[:OFFICE] + random.normal(0, taste, models)) / np.sqrt(2)
    activity = np.ceil(random.lognormal(np.log(MEDIAN_VOTES / TURNS), 1.4, VOTERS)).astype(int)
    owner = random.permutation(np.arange(VOTERS).repeat(activity))
    truth = random.normal(0, SPREAD, models)
    rating = truth + liking[owner] + random.normal(0, CONVERSATION_TASTE, (len(owner), models))
    conversation = np.arange(len(owner)).repeat(random.geometric(1 / TURNS, len(owner)))
    a = random.integers(models, size=len(conversation))
    b = (a + random.integers(1, models, len(a))) % models
    chance = expit((rating[conversation, a] - rating[conversation, b]) / ELO)
    voter = owner[conversation]
    return pd.DataFrame(
        {
            "a": NAMES[a],
            "b": NAMES[b],
            "score": (random.random(len(a)) < chance).astype(float),  # Ties would flag fewer.
            "conversation": conversation,
            "voter": voter.astype(str),
            "address": np.where(voter < OFFICE, "office", voter.astype(str)),
        }
    )


def ever_dropped(votes: pd.DataFrame) -> Dropped:
    """The shares of voters with a vote that any of LOOKS screenings leaves out, and of votes."""
    dropped = pd.Series(False, votes.index)
    for count in np.linspace(0, len(votes), LOOKS + 1, dtype=int)[1:]:
        seen = votes[:count]
        dropped[seen.index.difference(without_flagged(seen, screen(seen)).index)] = True
    voters = votes.assign(dropped=dropped).groupby("voter")
    lost = voters["dropped"].any()
    return Dropped(
        voters=lost.mean(),
        active_voters=lost[voters.size() >= ACTIVE_VOTES].mean(),
        office=lost[voters["address"].first() == "office"].mean(),
        votes=dropped.mean(),
    )


def honest_voters_dropped(runs: int, seed: int, llmfao: Path | None = None) -> Samples:
    """The headline is the worst of the arena sizes, with tastes of 50 points."""
    found = {}
    for taste, suffix in ((50, ""), (100, "_strong_tastes")):
        by_size = []
        for models in MODELS:
            random = default_rng([seed, models, taste])
            seasons = [ever_dropped(honest_votes(models, taste, random)) for _ in range(runs)]
            by_size.append(Dropped(*np.mean(seasons, axis=0)))
            note(f"Tastes of {taste} points, {models} models: {by_size[-1].voters:.4f}")
        for name, worst in zip(Dropped._fields, np.max(by_size, axis=0), strict=True):
            found[f"honest_{name}_dropped{suffix}"] = [float(worst)]
    if llmfao:
        votes = llmfao_votes(llmfao)
        findings = screen(votes)
        for finding in findings:
            note(f"LLMFAO's worker {finding.name} {finding.reason}")
        found["llmfao_voters_dropped"] = [len(findings) / votes["voter"].nunique()]
    return found
