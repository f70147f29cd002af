"""How often leaders' intervals hold in seasons unlike those that the method was developed on.

Do not adjust the method to these seasons. If it changes because of them, replace them.
"""

from collections.abc import Callable

import numpy as np
import pandas as pd
from harness import Samples, note
from numpy.random import Generator, default_rng

from domain.arena.bradley_terry import Floats
from simulation.intervals import measure
from simulation.seasons import CROWDS, RULES, Outcome, Season, simulate

Field = Callable[[Generator], Floats]  # draws the true ratings


def normal(*parts: tuple[int, float, float]) -> Field:
    """Each part is a number of models, their mean and their standard deviation."""
    return lambda random: np.concatenate([random.normal(mean, sd, n) for n, mean, sd in parts])


SEASONS: dict[str, tuple[Field, Season]] = {
    "flat": (normal((16, 0, 5)), Season()),
    "wide": (normal((40, 0, 150)), Season()),
    "heavy_tails": (lambda random: 30 * random.standard_t(2, 30), Season()),
    "outlier_above": (normal((29, 0, 30), (1, 400, 0)), Season()),
    "outlier_below": (normal((29, 0, 30), (1, -500, 0)), Season()),
    "two_clusters": (normal((10, 60, 15), (20, -60, 15)), Season()),
    "few": (normal((8, 0, 50)), Season()),
    "many": (normal((100, 0, 60)), Season()),
    "arrivals": (lambda random: random.normal(3 * np.arange(25), 30), Season(arrival_gap=800)),
    "correlated": (normal((24, 0, 60)), Season(CROWDS["uneven"])),
    "anchor": (normal((30, 0, 50)), Season(anchor="0")),
    "young": (normal((20, 0, 60)), Season(battles=800)),
    "grid_equal": (normal((32, 50, 0), (16, 0, 80)), Season(battles=16_000, variants=32)),
    "grid_close": (normal((12, 50, 8), (18, 0, 60)), Season(variants=12)),
    "grid_alone": (lambda _: -60 * np.linspace(-1, 1, 16) ** 2, Season(battles=6000, variants=16)),
}


def winners(outcome: Outcome, season: Season) -> set[int]:
    """The best of the grid, if there is one. Otherwise, the leaders."""
    best_first = [int(each.name) for each in outcome.standings if each.name != season.anchor]
    if season.variants:
        return {next(model for model in best_first if model < season.variants)}
    return set([model for model in best_first if model in outcome.deployed][: RULES.keep])


def held_out(runs: int, seed: int) -> Samples:
    results: Samples = {}
    of_leaders: list[float] = []
    of_grids: list[float] = []
    for number, (name, (field, season)) in enumerate(SEASONS.items()):
        random = default_rng([seed, number])
        rows = []
        for _ in range(runs):
            truth = field(random)
            outcome = simulate(truth, season, random)
            everyone = measure(truth, outcome, range(len(truth)), season.anchor)
            row = measure(truth, outcome, winners(outcome, season), season.anchor)
            rows.append(row | {"coverage_of_all": everyone["coverage"]})
        table = pd.DataFrame(rows)
        means = table.mean().to_dict() | {"coverage_error": table["coverage"].std() / runs**0.5}
        note(f"{name}: " + ", ".join(f"{key} {value:.3f}" for key, value in means.items()))
        results |= {f"{name}_{key}": [value] for key, value in means.items()}
        (of_grids if season.variants else of_leaders).append(means["coverage"])
    return {
        "coverage_of_leaders_worst_season": [min(of_leaders)],
        "coverage_of_best_of_grid": [min(of_grids)],
        **results,
    }
