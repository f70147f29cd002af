import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from domain.arena.standing import CENTRE, ELO, PRIOR_SPREAD
from domain.arena.votes import SCORES, Vote
from tests.support.votes import rate

MODELS = "pqrstuv"
FIGURES = {"rating", "low", "high", "doubt", "battles", "wins"}
few_examples = settings(max_examples=30)

runs = st.builds(
    lambda pair, label, conversation, times: [Vote(*pair, label, conversation)] * times,
    st.lists(st.sampled_from(MODELS), min_size=2, max_size=2, unique=True),
    st.sampled_from(list(SCORES)),
    st.sampled_from([None, "one", "two", "three"]),
    st.sampled_from([1, 1, 2, 7, 400]),
)
arenas = st.lists(runs, min_size=1, max_size=10).map(lambda all_: [v for r in all_ for v in r])


def assert_close(one, other):
    """Within half a point, because the Hessian is computed one step before the fit ends."""
    assert one.model_dump(include=FIGURES) == pytest.approx(
        other.model_dump(include=FIGURES), abs=0.5
    )


def linked(votes, name):
    group = {name}
    pairs = {frozenset(vote[:2]) for vote in votes}
    for _ in MODELS:
        group = group.union(*(pair for pair in pairs if pair & group))
    return group


@few_examples
@given(arenas, st.none() | st.sampled_from(MODELS))
def test_a_rating_is_finite_and_strictly_inside_its_interval_unless_anchored(votes, anchor):
    for name, each in rate(votes, anchor).items():
        assert math.isfinite(each.high - each.low)
        if name == anchor:
            assert (each.low, each.rating, each.high) == (CENTRE,) * 3
        else:
            assert each.low < each.rating < each.high


@few_examples
@given(arenas, st.permutations(MODELS), st.randoms(use_true_random=True))
def test_neither_order_nor_names_nor_sides_matter(votes, names, random):
    renamed = dict(zip(MODELS, names, strict=True))
    mirrored = {"a": "b", "b": "a"}

    def disguised(vote):
        a, b, label = renamed[vote.a], renamed[vote.b], vote.label
        sides = (a, b, label) if random.random() < 0.5 else (b, a, mirrored.get(label, label))
        return Vote(*sides, vote.conversation)

    after = rate([disguised(vote) for vote in random.sample(votes, len(votes))])
    for name, before in rate(votes).items():
        assert_close(before, after[renamed[name]])


@few_examples
@given(arenas, st.data())
def test_a_further_win_within_a_group_never_lowers_the_winner_or_lifts_the_loser(votes, data):
    winner, loser, *_ = data.draw(st.permutations(sorted(linked(votes, votes[0].a))))
    before, after = rate(votes), rate([*votes, Vote(winner, loser, "a")])
    assert after[winner].rating > before[winner].rating - 1e-3
    assert after[loser].rating < before[loser].rating + 1e-3


@few_examples
@given(arenas)
def test_a_group_is_a_connected_component_and_is_rated_independently(votes):
    found, group = rate(votes), linked(votes, votes[0].a)
    assert {name for name in found if found[name].group == found[votes[0].a].group} == group
    assert sum(found[name].rating for name in group) / len(group) == pytest.approx(CENTRE)
    for name, alone in rate([vote for vote in votes if vote.a in group]).items():
        assert_close(alone, found[name])


@few_examples
@given(arenas)
def test_expected_wins_equal_observed_wins_minus_the_prior_term(votes):
    found = rate(votes)
    for name, each in found.items():
        rivals = [found[v.b if v.a == name else v.a] for v in votes if name in (v.a, v.b)]
        expected = sum(1 / (1 + 10 ** ((rival.rating - each.rating) / 400)) for rival in rivals)
        pull = (each.rating - CENTRE) * ELO / PRIOR_SPREAD**2
        assert (each.battles, each.wins) == (len(rivals), pytest.approx(expected + pull, abs=0.01))
