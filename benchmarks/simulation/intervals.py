"""How often intervals hold, how wide they are, and how many battles retirement saves."""

from collections.abc import Container

import numpy as np
import pandas as pd
from harness import Samples, note
from numpy.random import Generator, default_rng

from domain.arena.bradley_terry import Floats
from domain.arena.ratings import Ratings
from domain.arena.standing import CENTRE, Standing
from simulation.seasons import CROWDS, MODELS, RULES, SPREAD, Outcome, Season, Voters, simulate


def measure(
    truth: Floats, outcome: Outcome, models: Container[int], anchor: str | None = None
) -> dict[str, float]:
    """The mean coverage, interval width and rating error of `models` in one simulation."""
    centred = CENTRE + truth - (truth.mean() if anchor is None else truth[int(anchor)])
    found = {}
    for suffix, standings in (("", outcome.standings), ("_unadjusted", outcome.unadjusted)):
        rows = [
            (each.low, each.rating, each.high, centred[int(each.name)])
            for each in standings
            if int(each.name) in models and each.name != anchor
        ]
        low, rating, high, true = np.transpose(rows)
        found[f"coverage{suffix}"] = np.mean((low <= true) & (true <= high))
        found[f"width{suffix}"] = np.mean(high - low)
    return found | {"bias": np.mean(rating - true)}


def coverage(runs: int, seed: int) -> Samples:
    """Of all models, without retirement. Each key has the crowd that is furthest from 95%."""
    crowds = {}
    for name, voters in CROWDS.items():
        for battles in (2000, 8000):
            random = default_rng([seed, battles])
            rows = [
                measure(truth, simulate(truth, Season(voters, battles), random), range(MODELS))
                for truth in random.normal(0, SPREAD, (runs, MODELS))
            ]
            crowds[f"{name}_{battles}"] = means = pd.DataFrame(rows).mean()
            note(f"{name}, {battles} battles: {means.round(4).to_dict()}")
    table = pd.DataFrame(crowds).T
    worst = {
        key: [max(table[key], key=lambda share: abs(share - 0.95))]
        for key in ("coverage", "coverage_unadjusted")
    }
    widening = {"width_over_unadjusted": [(table["width"] / table["width_unadjusted"]).mean()]}
    return worst | widening | {f"coverage_{key}": [row["coverage"]] for key, row in crowds.items()}


def uniform(truth: Floats, random: Generator) -> list[Standing]:
    """Random pairings in which every model has exactly its quota."""
    rounds = random.permuted(np.tile(np.arange(MODELS), (RULES.quota, 1)), axis=1)
    votes = Voters().vote(truth, rounds.reshape(-1, 2), random)
    return Ratings(votes.drop(columns="conversation")).standings()


def savings(runs: int, seed: int) -> Samples:
    """Compare with uniform pairing. Our top three are the models still deployed at the end."""
    random = default_rng(seed)
    rows, of_all, of_leaders = [], [], []
    for run, truth in enumerate(random.normal(0, SPREAD, (runs, MODELS)), start=1):
        best = set(truth.argsort()[-3:])
        outcome = simulate(truth, Season(), random)
        theirs = {int(standing.name) for standing in uniform(truth, random)[:3]}
        battles = sum(standing.battles for standing in outcome.standings) / 2
        rows.append((battles, len(best & outcome.deployed), len(best & theirs)))
        of_all.append(measure(truth, outcome, range(MODELS)))
        of_leaders.append(measure(truth, outcome, outcome.deployed))
        if run % 50 == 0:
            note(f"{run} of {runs} simulations")
    battles, ours, baseline = np.mean(rows, axis=0)
    losses = np.array([(row[2] - row[1]) / 3 for row in rows])
    everyone, leaders = pd.DataFrame(of_all), pd.DataFrame(of_leaders)
    return {
        "battles_saved": [MODELS * RULES.quota / 2 / battles],
        "top3_recall_loss": [losses.mean()],
        "top3_recall_loss_error": [losses.std() / runs**0.5],
        "top3_recall": [ours / 3],
        "top3_recall_uniform": [baseline / 3],
        "coverage_with_retirement": [everyone["coverage"].mean()],
        "width_with_retirement": [everyone["width"].mean()],
        "coverage_of_leaders_error": [leaders["coverage"].std() / runs**0.5],
        **{f"{key}_of_leaders": [leaders[key].mean()] for key in leaders},
    }
