import random

import numpy as np
import pytest
from sklearn.metrics import cohen_kappa_score

from domain.review.agreement import (
    CHOICES,
    VotedPair,
    between_people,
    cohens_kappa,
    coincidences,
    krippendorffs_alpha,
    with_judge,
)

LETTERS = {"a": "a", "b": "b", "t": "tie"}


def pairs(*votes, judge=None):
    """One conversation for each string of votes, such as "abt"."""
    verdicts = [LETTERS[each] for each in judge] if judge else [None] * len(votes)
    return [
        VotedPair(str(number), [LETTERS[each] for each in letters], verdict)
        for number, (letters, verdict) in enumerate(zip(votes, verdicts, strict=True))
    ]


def test_coincidences_count_each_vote_once():
    assert coincidences(["a", "a", "b"]).tolist() == [[1, 1, 0], [1, 0, 0], [0, 0, 0]]


def test_alpha_of_a_worked_example_with_uneven_voters():
    # 9 votes: 4 a, 3 b and 2 ties. Agreeing coincidences: 2 + 1 + 2 + 0 = 5, so 5/9 observed.
    # By chance (4*3 + 3*2 + 2*1) / (9*8) = 5/18, so alpha = (5/9 - 5/18) / (13/18) = 5/13.
    table = sum(coincidences(each.people) for each in pairs("aa", "aat", "bb", "bt"))
    assert krippendorffs_alpha(table) == pytest.approx(5 / 13)


def test_kappa_of_a_worked_example():
    # 35 of 50 agree, and chance gives 0.5 * 0.6 + 0.5 * 0.4 = 0.5, so kappa = 0.2 / 0.5.
    assert cohens_kappa(np.array([[20, 5, 0], [10, 15, 0], [0, 0, 0]])) == pytest.approx(0.4)


def test_kappa_against_each_vote_matches_scikit_learn():
    rng = random.Random(0)
    voted = []
    for number in range(60):
        judge = rng.choice(CHOICES)
        people = rng.choices([*CHOICES, judge], k=rng.randint(1, 4))
        voted.append(VotedPair(str(number % 15), people, judge))
    people, judge = zip(*[(v, each.judge) for each in voted for v in each.people], strict=True)
    found = with_judge(voted)
    assert found.chance_corrected.value == pytest.approx(cohen_kappa_score(people, judge))
    assert (found.pairs, found.conversations) == (60, 15)


def test_people_who_split_only_over_ties_agree_fully_without_them():
    found = between_people(pairs(*["aa"] * 5, *["bb"] * 5, *["at"] * 10, "a"))
    assert (found.pairs, found.raw.value, found.without_ties.value) == (20, 0.5, 1)


def test_a_few_unanimous_pairs_leave_room_for_doubt():
    few = between_people(pairs(*["aa", "bb"] * 5)).chance_corrected
    many = between_people(pairs(*["aa", "bb"] * 100)).chance_corrected
    assert few.value == few.high == 1
    assert few.low < 0.7 < 0.95 < many.low


def test_more_pairs_of_the_same_conversations_hardly_narrow_the_interval():
    voted = pairs(*["aa", "bb", "ab"] * 10)
    apart = [each._replace(conversation=str(n)) for n, each in enumerate(voted * 9)]
    once, repeated, independent = (between_people(each).raw for each in (voted, voted * 9, apart))
    assert repeated.high - repeated.low == pytest.approx(once.high - once.low, rel=0.1)
    assert independent.high - independent.low == pytest.approx((once.high - once.low) / 3, rel=0.1)


@pytest.mark.parametrize(
    ("found", "figure", "reason"),
    [
        (between_people([]), "raw", "needs 10 conversations with two votes, and has 0"),
        (between_people(pairs(*["ab"] * 9, "a")), "chance_corrected", "and has 9"),
        (between_people(pairs(*["aa"] * 10)), "chance_corrected", "every vote is the same"),
        (between_people(pairs(*["at"] * 10)), "without_ties", "two choices of a side, and has 0"),
        (with_judge(pairs(*["ab"] * 10)), "raw", "a vote and a verdict, and has 0"),
        (with_judge(pairs(*"b" * 10, judge="b" * 10)), "chance_corrected", "is the same"),
    ],
)
def test_a_figure_that_the_votes_cannot_give_is_null_with_a_reason(found, figure, reason):
    assert getattr(found, figure) is None
    assert reason in found.missing[figure]
    assert reason in found.describe(figure)
