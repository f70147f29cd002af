import evalica
import numpy as np
import pandas as pd
import pytest

from domain.arena.ratings import Ratings
from domain.arena.standing import ELO, Standing, ranked
from domain.arena.tally import capped, vote_frame, without_own_votes
from domain.arena.votes import Vote
from tests.support.votes import rate, series


def width(standing):
    return standing.high - standing.low


def test_ten_wins_to_one_are_four_hundred_points_around_a_thousand():
    found = rate(series("x", "y", wins=10_000, losses=1000))
    assert (found["x"].rating, found["y"].rating) == pytest.approx((1200, 800), abs=0.1)
    assert (found["x"].battles, found["x"].wins, list(found)) == (11_000, 10_000, ["x", "y"])


def test_a_tie_and_both_bad_are_half_a_win():
    halves = series("x", "y", wins=200, ties=100) + [Vote("y", "x", "both_bad")] * 100
    plain = series("x", "y", wins=300, losses=100)
    assert rate(halves)["x"].rating == pytest.approx(rate(plain)["x"].rating)
    assert width(rate(halves)["x"]) < width(rate(plain)["x"])


def test_an_even_contest_has_the_textbook_interval():
    x = rate(series("x", "y", wins=5000, losses=5000), anchor="y")["x"]
    assert x.high - x.rating == pytest.approx(1.96 * ELO * 2 / 100, rel=1e-3)


def test_the_fit_agrees_with_evalica():
    random = np.random.default_rng(0)
    truth, (a, b) = random.normal(size=12) / 2, random.integers(12, size=(2, 20_000))
    won = random.random(len(a)) < 1 / (1 + np.exp(truth[b] - truth[a]))
    votes = pd.DataFrame({"a": a.astype(str), "b": b.astype(str), "score": won})[a != b]
    winners = [evalica.Winner.X if each else evalica.Winner.Y for each in votes["score"]]
    expected = ELO * np.log(evalica.bradley_terry(votes["a"], votes["b"], winners).scores)
    for each in Ratings(votes).standings():
        assert each.rating == pytest.approx(1000 + expected[each.name] - expected.mean(), abs=0.5)


@pytest.mark.parametrize("record", [{"wins": 3}, {"ties": 1}, {"losses": 1}])
def test_a_newcomer_gets_a_finite_rating_and_a_wide_interval(record):
    found = rate(series("x", "y", wins=500, losses=500) + series("new", "x", **record), "x")
    assert abs(found["new"].rating - found["x"].rating) < 400
    assert found["new"].low < found["x"].rating < found["new"].high
    assert 500 < width(found["new"]) < 2500


def test_a_long_chain_of_clean_sweeps_stays_finite_and_in_order():
    found = rate([v for n in range(30) for v in series(f"{n:02}", f"{n + 1:02}", wins=2000)])
    assert list(found) == sorted(found)


def test_groups_that_never_met_are_flagged_and_centred_apart():
    votes = series("p", "q", 9, 1) + series("x", "y", 6, 4) + series("y", "z", 5, 5)
    found = rate(votes, anchor="q")
    assert {name: each.group for name, each in found.items()} == dict(x=1, y=1, z=1, p=2, q=2)  # noqa: C408
    assert np.mean([found[name].rating for name in "xyz"]) == pytest.approx(1000)
    assert (found["q"].low, found["q"].rating, found["q"].high) == (1000, 1000, 1000)


def test_repeating_a_vote_within_its_conversation_does_not_narrow_the_interval():
    once = [Vote("x", "y", "ab"[n % 3 == 0], str(n)) for n in range(300)]
    unclustered = [vote._replace(conversation=None) for vote in once]
    assert width(rate(once * 9)["x"]) == pytest.approx(width(rate(once)["x"]), rel=0.01)
    assert width(rate(unclustered * 9)["x"]) == pytest.approx(width(rate(once)["x"]) / 3, rel=0.01)


def test_a_thousand_votes_on_one_conversation_leave_a_wide_interval():
    assert rate(series("x", "y", 600, 400, conversation="only"))["x"].low < 900


def test_one_dominant_conversation_widens_the_interval_despite_many_small_ones():
    votes = series("x", "y", 100, 100) + series("x", "y", 400, 400, conversation="big")
    assert width(rate(votes)["x"]) > 3 * width(rate(series("x", "y", 500, 500))["x"])


def test_a_newcomer_does_not_affect_the_others_ranks_or_widen_their_intervals():
    votes = series("x", "y", 1200, 800) + series("y", "z", 1200, 800) + series("new", "y", ties=1)
    found = {each.name: each for each in ranked(list(rate(votes).values()))}
    assert [found[name].rank for name in "xyz"] == [1, 2, 3]
    assert found["x"].ci_half_width < 20 < 400 < found["new"].ci_half_width


def test_no_votes_give_no_standings():
    assert rate([]) == {}
    assert (
        Ratings(capped(without_own_votes(vote_frame([], ["developer_uid"]), {}), 5)).standings()
        == []
    )


def test_a_capped_voter_weighs_as_much_as_the_cap_and_unnamed_voters_are_not_capped():
    votes = vote_frame(series("x", "y", wins=1000, voter="fan") + series("x", "y", losses=10))
    standings = Ratings(capped(votes, 10)).standings()
    assert [each.rating for each in standings] == pytest.approx([1000, 1000])


def test_votes_on_ones_own_submissions_can_be_dropped():
    cast = [(*Vote("x", "y", "a"), developer) for developer in ("ann", "bob", "eve", None)]
    kept = without_own_votes(vote_frame(cast, ["developer_uid"]), {"x": "ann", "y": "bob"})
    assert list(kept.index) == [2, 3]


def test_ranks_tie_while_intervals_overlap_and_skip_ineligible_models():
    rows = [("a", 1300, 1), ("b", 1200, 1), ("c", 1190, 1), ("d", 1000, 1), ("far", 900, 2)]
    standings = [
        Standing(
            name=name,
            rating=at,
            low=at - 20,
            high=at + 20,
            ci_half_width=20,
            battles=1,
            wins=0,
            group=group,
        )
        for name, at, group in rows
    ]
    assert [each.rank for each in ranked(standings)] == [1, 2, 2, 4, 1]
    assert [each.rank for each in ranked(standings, {"a"})] == [None, 1, 1, 3, 1]
