"""Pairing, ratings, screening and keep rates, under simulated and real voters.

docs/ratings.md, docs/screening.md and docs/kept.md have the methods.
"""

import time
from collections.abc import Callable
from pathlib import Path

import evalica
import numpy as np
import pandas as pd
from harness import Samples, interleave, note, parser, ratios, report
from numpy.random import default_rng
from simulation.chatters import keep_rate_coverage, turns_to_verdict
from simulation.held_out import held_out
from simulation.honest_voters import honest_voters_dropped
from simulation.intervals import coverage, savings
from simulation.length import against_statsmodels, planted_taste
from simulation.rigging import rigging_cost
from simulation.seasons import Voters

from domain.arena.ratings import Ratings
from domain.arena.standing import ELO

PARTS = ["speed", "coverage", "savings", "held-out", "length", "rigging", "honest", "keeps"]


def speed(rounds: int, seed: int) -> Samples:
    """Time the fit against evalica. Both start from a data frame with model names as strings."""
    random = default_rng(seed)
    first = random.integers(1000, size=1_000_000)
    pairs = np.column_stack((first, (first + random.integers(1, 1000, len(first))) % 1000))
    votes = Voters(ties=0.2).vote(random.normal(0, 100, 1000), pairs, random)
    # Not Arrow's strings, with which evalica is four times as slow.
    votes = votes.astype({"a": object, "b": object}).assign(conversation=np.arange(len(votes)) // 4)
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
    options = parser(__doc__, PARTS)
    options.add_argument("--runs", type=int, default=400, help="the number of simulations")
    options.add_argument("--seed", type=int, default=0)
    options.add_argument(
        "--llmfao",
        type=Path,
        metavar="FOLDER",
        help="a folder with LLMFAO's crowd-comparisons.csv and results.jsonl",
    )
    args = options.parse_args()
    if args.llmfao is None:
        note("Without --llmfao, all that needs real votes is skipped, such as rigging_cost.")
    results: Samples = {}
    if "speed" in args.only:
        results |= speed(2 * args.rounds + 1, args.seed)
    if "coverage" in args.only:
        results |= coverage(args.runs // 4, args.seed)
    if "savings" in args.only:
        results |= savings(args.runs, args.seed)
    if "held-out" in args.only:
        results |= held_out(args.runs // 2, args.seed)
    if "length" in args.only:
        results |= planted_taste(args.runs // 2, args.seed)
        if args.llmfao:
            results |= against_statsmodels(args.llmfao)
    if "rigging" in args.only and args.llmfao:
        results |= rigging_cost(args.llmfao, args.seed)
    if "honest" in args.only:
        results |= honest_voters_dropped(args.runs // 40, args.seed, args.llmfao)
    if "keeps" in args.only:
        results |= keep_rate_coverage(args.runs, args.seed)
        results |= turns_to_verdict(args.runs, args.seed)
    report(results, args.json)


if __name__ == "__main__":
    main()
