import pytest
from numpy.random import default_rng

from domain.arena.pairing import Pairing, chances
from domain.arena.standing import Standing


def at(rating, margin=10, group=1):
    low, high = rating - margin, rating + margin
    return Standing(
        name="",
        rating=rating,
        low=low,
        high=high,
        ci_half_width=margin,
        battles=9,
        wins=4,
        group=group,
    )


@pytest.mark.parametrize(
    ("better", "worse"),
    [
        (None, at(1000)),
        (at(1000, 50), at(1000)),
        (at(1010), at(1500)),
        (at(1000, group=2), at(1000)),
    ],
    ids=["a newcomer", "uncertain", "close", "never met"],
)
def test_the_more_informative_pair_is_more_likely(better, worse):
    found = chances([at(1000), better, worse])
    assert found[0, 1] > 2 * found[0, 2] > 0


def test_any_two_can_meet_on_either_side_but_none_meets_itself():
    entrants = [at(1000, 0), at(3000, 0), None]
    assert chances(entrants) == pytest.approx(chances(entrants).T)
    drawn = {tuple(pair) for pair in Pairing(entrants).draw(default_rng(0), 2000)}
    assert drawn == {(a, b) for a in range(3) for b in range(3) if a != b}
