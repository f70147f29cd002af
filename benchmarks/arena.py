"""Pairing, ratings and retirement under simulated voters. docs/arena.md has the method."""

import time
from collections.abc import Callable
from typing import NamedTuple

import evalica
import numpy as np
import pandas as pd
from harness import Samples, interleave, note, parser, ratios, report
from numpy.random import Generator, default_rng
from scipy.special import expit, ndtr

from blocks.settings import Settings
from domain.arena.pairing import Pairing
from domain.arena.ratings import Floats, Indices, Ratings
from domain.arena.retirement import Contestant, retirements
from domain.arena.standing import CENTRE, ELO, Standing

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


def speed(rounds: int, seed: int) -> Samples:
    """Time the fit against evalica. Both start from a data frame with model names as strings."""
    random = default_rng(seed)
    first = random.integers(1000, size=1_000_000)
    pairs = np.column_stack((first, (first + random.integers(1, 1000, len(first))) % 1000))
    votes = Voters(ties=0.2).vote(random.normal(0, 100, 1000), pairs, random)
    votes = votes.astype({"a": str, "b": str}).assign(conversation=np.arange(len(votes)) // 4)
    winner = votes["score"].map(
        {1: evalica.Winner.X, 0: evalica.Winner.Y, 0.5: evalica.Winner.Draw}
    )

    def seconds(work: Callable[[], object]) -> Callable[[], float]:
        def timed() -> float:
            began = time.perf_counter()
            work()
            return time.perf_counter() - began

        return timed

    def theirs() -> "pd.Series[float]":
        return evalica.bradley_terry(votes["a"], votes["b"], winner).scores

    strengths = theirs()
    gaps = [s.rating - ELO * np.log(strengths[s.name]) for s in Ratings(votes).standings()]
    assert np.ptp(gaps) < 2, "Paddock and evalica compute different ratings."
    times = interleave(
        rounds,
        {
            "paddock_seconds": seconds(lambda: Ratings(votes).standings()),
            "evalica_seconds": seconds(theirs),
        },
    )
    return {"vs_evalica": ratios(times["evalica_seconds"], times["paddock_seconds"]), **times}


def main() -> None:
    options = parser(__doc__, ["speed", "coverage", "savings"])
    options.add_argument("--runs", type=int, default=400, help="the number of simulations")
    options.add_argument("--seed", type=int, default=0)
    args = options.parse_args()
    results: Samples = {}
    if "speed" in args.only:
        results |= speed(2 * args.rounds + 1, args.seed)
    if "coverage" in args.only:
        results |= coverage(args.runs // 4, args.seed)
    if "savings" in args.only:
        results |= savings(args.runs, args.seed)
    report(results, args.json)


if __name__ == "__main__":
    main()
