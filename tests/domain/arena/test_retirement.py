import pytest

from domain.arena.ratings import Ratings
from domain.arena.retirement import Contestant, retirements
from domain.arena.standing import RetirementRules
from domain.arena.tally import capped, vote_frame
from tests.support.votes import series

RULES = RetirementRules(quota=1000, keep=2, z=3, min_battles=20)
LEADERS = series("first", "second", wins=1100, losses=900)


def retired(votes, **traits):
    ratings = Ratings(vote_frame(LEADERS + votes))
    entrants = [Contestant(each, **traits.get(each.name, {})) for each in ratings.standings()]
    return retirements(ratings, entrants, RULES)


@pytest.mark.parametrize(
    ("wins", "losses", "early"),
    [(10, 90, True), (490, 510, False), (45, 55, None), (0, 19, None)],
    ids=["clearly below", "quota", "too close", "too few"],
)
def test_a_submission_retires_when_clearly_worse_or_at_its_quota(wins, losses, early):
    verdicts = retired(series("x", "second", wins, losses))
    assert {name: each.early for name, each in verdicts.items()} == (
        {} if early is None else {"x": early}
    )


def test_the_reason_names_the_evidence():
    reason = retired(series("x", "second", 10, 90))["x"].reason
    assert "after 100 battles" in reason
    assert "standard errors below first and second" in reason


@pytest.mark.parametrize("trait", [{"pinned": True}, {"battles_before": 90}])
def test_a_pinned_or_redeployed_submission_stays(trait):
    assert retired(series("x", "second", 10, 90), x=trait) == {}


def test_a_lucky_newcomer_displaces_no_leader():
    assert retired(series("new", "first", wins=3)) == {}


def test_an_ineligible_submission_takes_no_leaders_place():
    verdicts = retired(series("x", "second", 490, 510), first={"eligible": False})
    assert list(verdicts) == ["first"]


def test_one_capped_voter_cannot_use_up_a_quota():
    votes = vote_frame(LEADERS + series("x", "second", 6000, 7000, voter="fan"))
    ratings = Ratings(capped(votes, 10))
    assert retirements(ratings, [Contestant(each) for each in ratings.standings()], RULES) == {}


def test_a_group_is_measured_only_against_itself():
    assert retired(series("x", "y", 100, 1900)) == {}
