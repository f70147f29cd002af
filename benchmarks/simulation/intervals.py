"""How often intervals hold, and how many battles retirement saves."""

import numpy as np
from harness import Samples, note
from numpy.random import Generator, default_rng

from domain.arena.bradley_terry import Floats
from domain.arena.ratings import Ratings
from domain.arena.standing import CENTRE, Standing
from simulation.seasons import CROWDS, MODELS, RULES, SPREAD, Voters, simulate


def ci_coverage(truth: Floats, standings: list[Standing]) -> float:
    centred = CENTRE + truth - truth.mean()
    return float(np.mean([s.low <= centred[int(s.name)] <= s.high for s in standings]))


def coverage(runs: int, seed: int) -> Samples:
    found = {}
    for name, voters in CROWDS.items():
        for battles in (2000, 8000):
            random = default_rng([seed, battles])
            truths = random.normal(0, SPREAD, (runs, MODELS))
            shares = [ci_coverage(t, simulate(t, voters, random, battles)[0]) for t in truths]
            found[f"coverage_{name}_{battles}"] = share = float(np.mean(shares))
            note(f"{name}, {battles} battles: {share:.4f}")
    worst = max(found.values(), key=lambda share: abs(share - 0.95))
    return {key: [share] for key, share in ({"coverage": worst} | found).items()}


def uniform(truth: Floats, random: Generator) -> list[Standing]:
    """Random pairings in which every model has exactly its quota."""
    rounds = random.permuted(np.tile(np.arange(MODELS), (RULES.quota, 1)), axis=1)
    votes = Voters().vote(truth, rounds.reshape(-1, 2), random)
    return Ratings(votes.drop(columns="conversation")).standings()


def savings(runs: int, seed: int) -> Samples:
    """Compare with uniform pairing. Our top three are the models still deployed at the end."""
    random = default_rng(seed)
    rows, of_leaders = [], []
    for run, truth in enumerate(random.normal(0, SPREAD, (runs, MODELS)), start=1):
        best = set(truth.argsort()[-3:])
        standings, kept = simulate(truth, Voters(), random)
        theirs = {int(standing.name) for standing in uniform(truth, random)[:3]}
        battles = sum(standing.battles for standing in standings) / 2
        rows.append((battles, len(best & kept), len(best & theirs), ci_coverage(truth, standings)))
        leaders = [standing for standing in standings if int(standing.name) in kept]
        errors = [each.rating - CENTRE - truth[int(each.name)] + truth.mean() for each in leaders]
        of_leaders.append((ci_coverage(truth, leaders), np.mean(errors)))
        if run % 50 == 0:
            note(f"{run} of {runs} simulations")
    battles, ours, baseline, share = np.mean(rows, axis=0)
    losses = np.array([(row[2] - row[1]) / 3 for row in rows])
    return {
        "battles_saved": [MODELS * RULES.quota / 2 / battles],
        "top3_recall_loss": [losses.mean()],
        "top3_recall_loss_error": [losses.std() / runs**0.5],
        "top3_recall": [ours / 3],
        "top3_recall_uniform": [baseline / 3],
        "coverage_with_retirement": [share],
        "coverage_of_leaders": [np.mean(of_leaders, axis=0)[0]],
        "bias_of_leaders": [np.mean(of_leaders, axis=0)[1]],
    }
