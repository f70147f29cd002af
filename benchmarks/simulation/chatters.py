"""Keep rates under simulated chatters. docs/kept.md has the method."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pandas as pd
from harness import Samples, note
from numpy.random import Generator, default_rng
from scipy.special import expit

from domain.arena.bradley_terry import Floats, Indices
from domain.arena.keeps.rates import keep_rates
from domain.arena.ratings import Ratings
from domain.arena.standing import ELO, ranked

MODELS = 8
AWAKE = 3
CHATTERS = 200
MAX_REPLIES = 8  # to one message
TURNS_PER_CONVERSATION = 15
CONVERSATIONS_PER_ROTATION = 4
GAP = 30  # rating points
POWER = 0.8


class Chats(NamedTuple):
    """A row for each turn. A reply's appeal has Gumbel noise, so pairs follow Bradley-Terry."""

    conversation: Indices
    pool: Indices
    strengths: Floats  # of each model, as this conversation's chatter sees it
    authors: Indices  # of each reply that the chatter could ask for
    noise: Floats
    demands: Floats  # the appeal that satisfies the chatter
    patience: Indices  # replies, after which the chatter settles for the best
    recency: float

    @property
    def appeal(self) -> Floats:
        return np.take_along_axis(self.strengths, self.authors, axis=1) + self.noise

    def play(self, appeal: Floats) -> tuple[Indices, Indices]:
        """The index of each turn's last reply, and of the one that is kept."""
        index = np.arange(MAX_REPLIES)
        stops = (appeal >= self.demands[:, None]) | (index + 1 >= self.patience[:, None])
        last = stops.argmax(axis=1)
        remembered = appeal + self.recency * (index == last[:, None])
        return last, np.where(index <= last[:, None], remembered, -np.inf).argmax(axis=1)

    def replies(self) -> pd.DataFrame:
        last, kept = self.play(self.appeal)
        turn, index = np.nonzero(np.arange(MAX_REPLIES) <= last[:, None])
        columns = {
            "submission_id": self.authors[turn, index].astype(str),
            "pool": self.pool[turn],
            "position": index + 1,
            "conversation_id": self.conversation[turn],
            "kept": index == kept[turn],
        }
        return pd.DataFrame(columns)

    def true_keep_rate(self, model: int) -> float:
        """Replace each reply that was shown with the model's, and count how often it is kept."""
        appeal = self.appeal
        kept_count = shown_count = 0
        for index in range(MAX_REPLIES):
            changed = appeal.copy()
            changed[:, index] = self.strengths[:, model] + self.noise[:, index]
            last, kept = self.play(changed)
            kept_count += int((kept == index).sum())
            shown_count += int((last >= index).sum())
        return kept_count / shown_count


class Population:
    """Chatters differ in how much they chat, how much they demand and how long they swipe."""

    def __init__(self, ratings: Floats, recency: float, random: Generator) -> None:
        self._strengths = ratings / ELO
        self._recency = recency
        activity = random.lognormal(0, 1, CHATTERS)
        self._activity = activity / activity.sum()
        self._demands = random.normal(0, 1, CHATTERS)
        self._patience = random.integers(1, MAX_REPLIES + 1, CHATTERS)

    def chat(self, turns: int, random: Generator, taste: float = 0.3) -> Chats:
        """`taste` is how much a model's strength varies between conversations, in log-odds."""
        conversation = np.cumsum(random.random(turns) < 1 / TURNS_PER_CONVERSATION, dtype=np.intp)
        count = conversation[-1] + 1
        chatter = random.choice(CHATTERS, count, p=self._activity)[conversation]
        models = len(self._strengths)
        rotation = conversation // CONVERSATIONS_PER_ROTATION
        awake = random.random((rotation[-1] + 1, models)).argsort(axis=1)[rotation, :AWAKE]
        draws = random.integers(awake.shape[1], size=(turns, MAX_REPLIES))
        return Chats(
            conversation=conversation,
            pool=(2**awake).sum(axis=1),
            strengths=self._strengths + random.normal(0, taste, (count, models))[conversation],
            authors=np.take_along_axis(awake, draws, axis=1),
            noise=random.gumbel(size=(turns, MAX_REPLIES)),
            demands=self._demands[chatter] + random.normal(0, 0.3, count)[conversation],
            patience=self._patience[chatter],
            recency=self._recency,
        )


def keep_rate_coverage(runs: int, seed: int) -> Samples:
    """Each of ten populations has `runs` / 10 seasons of each length."""
    random = default_rng(seed)
    rows = []
    for recency in np.linspace(0.5, 3, 10):
        population = Population(random.normal(0, 60, MODELS), recency, random)
        everybody = population.chat(400_000, random)
        truth = [everybody.true_keep_rate(model) for model in range(MODELS)]
        for turns in (2000, 20_000) * max(1, runs // 10):
            for row in keep_rates(population.chat(turns, random).replies()).rows:
                true = truth[int(row.submission_id)]
                low, high = row.interval
                offered = row.kept + row.discarded
                share = row.kept / offered
                plain = abs(share - true) <= 1.96 * (share * (1 - share) / offered) ** 0.5
                rows.append((turns, low <= true <= high, plain, (high - low) / 2))
        note(f"keep rates at a recency bonus of {recency:.1f}")
    results = pd.DataFrame(rows, columns=["turns", "coverage", "plain_coverage", "half_width"])
    by_length = results.groupby("turns").mean()
    worst = max(by_length["coverage"], key=lambda share: abs(share - 0.95))
    return {"keep_rate_coverage": [worst]} | {
        f"keep_rate_{name}_{turns}": [value]
        for name, column in by_length.items()
        for turns, value in column.items()
    }


def turns_to_verdict(runs: int, seed: int) -> Samples:
    """The turns, and the battles, after which the better of two models ranks first alone."""
    random = default_rng(seed)
    population = Population(np.array([GAP, 0]), recency=1.5, random=random)

    def by_chat(turns: int) -> bool:
        rows = keep_rates(population.chat(turns, random, taste=0).replies()).rows
        return [(row.submission_id, row.rank) for row in rows] == [("0", 1), ("1", 2)]

    def by_battle(battles: int) -> bool:
        scores = random.random(battles) < expit(GAP / ELO)
        standings = ranked(Ratings(pd.DataFrame({"a": "0", "b": "1", "score": scores})).standings())
        return [(each.name, each.rank) for each in standings] == [("0", 1), ("1", 2)]

    return {
        "turns_to_verdict": [_needed(by_chat, runs)],
        "battles_to_verdict": [_needed(by_battle, runs)],
    }


def _needed(has_verdict: Callable[[int], bool], runs: int) -> float:
    """Raise the size until `POWER` of the runs have a verdict, then interpolate its logarithm."""
    size = 250.0
    below = power = 0.0
    while power < POWER:
        size *= 2**0.5
        below, power = power, float(np.mean([has_verdict(int(size)) for _ in range(runs)]))
    return round(size / 2 ** (0.5 * (power - POWER) / (power - below)), -1)
