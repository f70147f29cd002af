import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from scipy.special import expit

from domain.arena.length_control import LengthControlledRatings
from domain.arena.ratings import Ratings
from domain.arena.standing import ELO, PRIOR_SPREAD

TRUTH = {"terse": 1050, "plain": 1000, "wordy": 950}
TYPICAL_LENGTH = np.array([100, 200, 400])


def votes_with_a_taste(coefficient, count=6000):
    """The worse a model, the longer its replies. A conversation has three correlated votes."""
    random = np.random.default_rng(0)
    conversation = np.arange(count) // 3
    a = random.integers(3, size=count)[conversation]
    b = (a + random.integers(1, 3, count)[conversation]) % 3
    length_a, length_b = TYPICAL_LENGTH[[a, b]] * random.lognormal(0, 0.6, (2, count))
    names, truth = np.array(list(TRUTH)), np.array(list(TRUTH.values()))
    gap = truth[a] - truth[b] + coefficient * (length_a - length_b) / (length_a + length_b)
    shared = random.random(count) < 0.5
    draw = np.where(shared, random.random(count)[conversation], random.random(count))
    return pd.DataFrame(
        {
            "a": names[a],
            "b": names[b],
            "score": 1.0 * (draw < expit(gap / ELO)),
            "conversation": conversation,
            "length_a": length_a,
            "length_b": length_b,
        }
    )


def ratings_of(ratings):
    return {each.name: each.rating for each in ratings.standings()}


def test_a_planted_taste_for_length_is_measured_and_undone():
    votes = votes_with_a_taste(400)
    controlled = LengthControlledRatings(votes)
    assert list(ratings_of(Ratings(votes))) == ["wordy", "plain", "terse"]
    assert ratings_of(controlled) == pytest.approx(TRUTH, abs=12)
    assert 350 < controlled.effect.low < 400 < controlled.effect.high < 450


def test_the_fit_and_its_clustered_intervals_agree_with_statsmodels():
    votes = votes_with_a_taste(400)
    features = [1.0 * (votes["a"] == name) - (votes["b"] == name) for name in ("terse", "wordy")]
    features.append(votes.eval("(length_a - length_b) / (length_a + length_b)"))
    model = sm.Logit(votes["score"], np.column_stack(features) / ELO)
    theirs = model.fit(cov_type="cluster", cov_kwds={"groups": votes["conversation"]}, disp=False)

    controlled = LengthControlledRatings(votes)
    terse, _, wordy = controlled.standings(anchor="plain")
    ours = np.array([(each.low, each.high) for each in (terse, wordy, controlled.effect)])
    ours[:2] -= 1000
    assert ours == pytest.approx(theirs.conf_int().to_numpy(), abs=1.5)


def test_without_a_taste_the_ratings_stay_and_the_coefficient_widens_their_intervals():
    votes = votes_with_a_taste(0)
    plain, controlled = Ratings(votes), LengthControlledRatings(votes)
    assert controlled.effect.low < 0 < controlled.effect.high
    assert ratings_of(controlled) == pytest.approx(ratings_of(plain), abs=8)
    assert controlled.standings()[0].ci_half_width > 1.2 * plain.standings()[0].ci_half_width


def test_length_cannot_be_told_from_quality_if_each_model_always_writes_the_same_length():
    rows = [("x", "y", score, 300, 100) for score in [1] * 700 + [0] * 300]
    votes = pd.DataFrame(rows, columns=["a", "b", "score", "length_a", "length_b"])
    controlled = LengthControlledRatings(votes)
    x = controlled.standings()[0]
    assert x.low < 1000 < x.high
    assert controlled.effect.low < 0 < controlled.effect.high


@pytest.mark.parametrize("length", [0, 50])
def test_equal_lengths_give_the_plain_ratings_and_say_nothing_about_the_taste(length):
    votes = votes_with_a_taste(0, 300).assign(length_a=length, length_b=length)
    controlled = LengthControlledRatings(votes)
    for ours, plain in zip(controlled.standings(), Ratings(votes).standings(), strict=True):
        assert ours.model_dump() == pytest.approx(plain.model_dump())
    assert controlled.effect.high == pytest.approx(1.96 * PRIOR_SPREAD, rel=1e-3)


def test_votes_without_both_lengths_are_left_out_and_counted():
    votes = votes_with_a_taste(400, 300)
    unknown = pd.DataFrame({"a": "old", "b": "terse", "score": 1, "length_a": [None, 5]})
    controlled = LengthControlledRatings(pd.concat([votes, unknown]))
    assert (controlled.effect.votes, controlled.effect.votes_without_lengths) == (300, 2)
    assert controlled.standings() == LengthControlledRatings(votes).standings()


@pytest.mark.parametrize("count", [0, 30])
def test_no_lengths_give_no_standings(count):
    votes = votes_with_a_taste(0, 30).drop(columns=["length_a", "length_b"])[:count]
    controlled = LengthControlledRatings(votes)
    assert controlled.standings() == []
    assert (controlled.effect.votes, controlled.effect.votes_without_lengths) == (0, count)
