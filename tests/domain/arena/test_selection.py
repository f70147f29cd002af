import numpy as np
import pytest
from scipy import sparse

from domain.arena.ratings import Ratings
from domain.arena.selection import adjusted_standings
from domain.arena.shrinkage import Estimate, shrink
from domain.arena.standing import Retirement
from domain.arena.tally import vote_frame
from tests.support.votes import series

EARLY = Retirement(reason="", early=True, battles=400, attempt=1)


def against_a_base(wins, battles=400):
    """Each model meets only `base`, and wins so many battles."""
    votes = [series(name, "base", won, battles - won) for name, won in wins.items()]
    return Ratings(vote_frame([vote for each in votes for vote in each]))


def by_name(standings):
    return {each.name: each for each in standings}


def shrunk(mean, error):
    estimate = Estimate(np.array(mean, float), error**2 * np.eye(len(mean)))
    return shrink(estimate, sparse.eye_array(len(mean), format="csr"))


def test_estimates_that_differ_only_by_noise_are_pulled_together():
    noise = np.random.default_rng(0).normal(0, 30, 100)
    assert np.ptp(shrunk(noise, 30).mean) < 0.2 * np.ptp(noise)


def test_as_much_noise_as_signal_halves_the_distances_and_the_variances():
    observed = np.random.default_rng(0).normal(0, 30 * 2**0.5, 200)
    posterior = shrunk(observed, 30)
    assert posterior.mean.std() == pytest.approx(observed.std() / 2, rel=0.15)
    assert posterior.covariance.diagonal().mean() == pytest.approx(30**2 / 2, rel=0.15)


def test_a_far_outlier_stays_and_does_not_keep_the_others_apart():
    noise = np.random.default_rng(0).normal(0, 30, 40)
    outlier, *others = shrunk([-600, *noise], 30).mean
    assert outlier < -570
    assert np.ptp(others) < 0.5 * np.ptp(noise)


def test_only_lower_bounds_and_the_upper_bounds_of_early_retirees_move_and_only_outwards():
    ratings = against_a_base({"lucky": 222, "p": 204, "q": 200, "r": 196, "s": 180, "out": 178})
    plain = by_name(ratings.standings())
    adjusted = by_name(adjusted_standings(ratings, retired={"out": EARLY}))
    assert adjusted["lucky"].low < plain["lucky"].low - 5
    assert adjusted["out"].high > plain["out"].high + 5
    assert adjusted["s"] == plain["s"]
    for name, each in adjusted.items():
        assert each.low <= plain[name].low < each.rating == plain[name].rating < each.high


def test_a_model_that_is_no_leader_keeps_its_interval_until_another_retires():
    ratings = against_a_base({f"m{wins}": wins for wins in [*range(180, 213), 220, 221, 222, 223]})
    plain = by_name(ratings.standings())["m220"]
    assert by_name(adjusted_standings(ratings))["m220"] == plain
    assert by_name(adjusted_standings(ratings, retired={"m180": EARLY}))["m220"].low < plain.low


def test_the_best_of_many_equal_variants_is_not_declared_better_than_they_are():
    grid = {f"v{n}": 200 + wins for n, wins in enumerate([24, *range(-14, 15)])}
    rivals = {f"r{wins}": wins for wins in range(40, 361, 8)}
    ratings = against_a_base(grid | rivals)
    alone = by_name(adjusted_standings(ratings, "base"))
    together = by_name(adjusted_standings(ratings, "base", families=dict.fromkeys(grid, "grid")))
    assert together["v0"].low < 1000 < alone["v0"].low
    assert (together["base"].low, together["base"].high) == (1000, 1000)


def test_groups_that_never_met_are_adjusted_apart():
    first, second = series("x", "y", 60, 40), series("p", "q", 9, 1)
    both = by_name(adjusted_standings(Ratings(vote_frame(first + second)), anchor="q"))
    x, _ = adjusted_standings(Ratings(vote_frame(first)))
    assert (both["x"].low, both["x"].high) == pytest.approx((x.low, x.high), abs=0.01)
    assert (both["q"].low, both["q"].high) == (1000, 1000)


def test_no_votes_give_no_standings():
    assert adjusted_standings(Ratings(vote_frame([]))) == []
