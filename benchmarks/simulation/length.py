"""Length control: against statsmodels on real votes, and against a planted taste for length."""

from pathlib import Path

import numpy as np
import pandas as pd
import statsmodels.api as sm
from harness import Samples
from numpy.random import default_rng
from scipy.special import expit, stdtrit

from domain.arena.length_control import LengthControlledRatings
from domain.arena.ratings import Ratings
from domain.arena.standing import CENTRE, ELO, Standing
from simulation.seasons import MODELS, NAMES, SPREAD

PLANTED = 300  # A reply twice as long gains 100 points.
BATTLES = 20_000


def planted_taste(runs: int, seed: int) -> Samples:
    """Simulated voters prefer long replies. Length is unrelated to a model's quality."""
    random = default_rng(seed)
    rows = []
    for truth in random.normal(0, SPREAD, (runs, MODELS)):
        a = random.integers(MODELS, size=BATTLES)
        b = (a + random.integers(1, MODELS, BATTLES)) % MODELS
        typical = random.lognormal(5.5, 0.5, MODELS)
        length_a, length_b = typical[[a, b]] * random.lognormal(0, 0.5, (2, BATTLES))
        gap = truth[a] - truth[b] + PLANTED * (length_a - length_b) / (length_a + length_b)
        votes = pd.DataFrame({"a": NAMES[a], "b": NAMES[b]}).assign(
            score=random.random(BATTLES) < expit(gap / ELO), length_a=length_a, length_b=length_b
        )
        true = pd.Series(CENTRE + truth - truth.mean()).rename(str)
        fit = LengthControlledRatings(votes)
        plain = _table(Ratings(votes).standings()).loc[true.index]
        controlled = _table(fit.standings()).loc[true.index]
        rows.append(
            {
                "length_rmse_plain": np.sqrt(np.mean((plain["rating"] - true) ** 2)),
                "length_rmse_controlled": np.sqrt(np.mean((controlled["rating"] - true) ** 2)),
                "length_coverage": true.between(controlled["low"], controlled["high"]).mean(),
                "length_taste_recovered": fit.effect.coefficient / PLANTED,
                "length_taste_coverage": fit.effect.low <= PLANTED <= fit.effect.high,
            }
        )
    return {str(key): [mean] for key, mean in pd.DataFrame(rows).mean().items()}


def against_statsmodels(llmfao: Path) -> Samples:
    """`llmfao` is a folder with LLMFAO's crowd-comparisons.csv and results.jsonl."""
    votes = _llmfao_votes(llmfao)
    fit = LengthControlledRatings(votes)
    ours = _table(fit.standings())
    rating, error = _logistic_regression(votes, list(ours.index))
    margin = stdtrit(votes["conversation"].nunique() - 1, 0.975) * error
    width_ratio = (ours["high"] - ours["rating"]) / margin[:-1]
    plain = _table(Ratings(votes).standings())
    effect = fit.effect
    return {
        "length_rating_gap": [np.abs(ours["rating"] - CENTRE - rating[:-1]).max()],
        "length_width_ratio": list(width_ratio),
        "length_coefficient": [effect.coefficient],
        "length_coefficient_statsmodels": [rating[-1]],
        "length_coefficient_margin": [effect.high - effect.coefficient],
        "length_coefficient_margin_statsmodels": [margin[-1]],
        "length_largest_correction": [(ours["rating"] - plain["rating"]).abs().max()],
    }


def _llmfao_votes(folder: Path) -> pd.DataFrame:
    """The votes on one pair of replies are one cluster."""
    votes = pd.read_csv(folder / "crowd-comparisons.csv")
    replies = pd.read_json(folder / "results.jsonl", lines=True).set_index(["model", "prompt"])
    lengths = replies["result"].str.len().rename("length")
    return pd.DataFrame(
        {
            "a": votes["left"],
            "b": votes["right"],
            "score": votes["winner"].map({"left": 1, "tie": 0.5, "right": 0}),
            "conversation": votes["id"],
            "length_a": votes.join(lengths, on=["model_x", "prompt"])["length"],
            "length_b": votes.join(lengths, on=["model_y", "prompt"])["length"],
        }
    )


def _logistic_regression(votes: pd.DataFrame, names: list[str]) -> tuple[np.ndarray, np.ndarray]:
    """Return the centred ratings, then the coefficient, and their clustered standard errors."""
    a, b = (votes[[side]].to_numpy() == names for side in "ab")
    difference = (votes["length_a"] - votes["length_b"]) / (votes["length_a"] + votes["length_b"])
    features = np.column_stack((1.0 * a - b, difference.fillna(0)))
    # The first model's rating is minus the sum of the others, so that the mean is 0.
    from_free = np.eye(len(names) + 1)[:, 1:]
    from_free[0, :-1] = -1
    model = sm.GLM(votes["score"].to_numpy(), features @ from_free, sm.families.Binomial())
    found = model.fit(cov_type="cluster", cov_kwds={"groups": votes["conversation"].to_numpy()})
    variance = (from_free @ found.cov_params() @ from_free.T).diagonal()
    return ELO * from_free @ found.params, ELO * np.sqrt(variance)


def _table(standings: list[Standing]) -> pd.DataFrame:
    return pd.DataFrame([each.model_dump() for each in standings]).set_index("name")
