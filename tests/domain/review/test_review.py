from collections import Counter
from datetime import UTC, datetime

import pytest

from domain.review.link import address_warning
from domain.review.review import PairScore, ReplyOrder, Review, Vote, pairs_left
from domain.review.tally import tally

NOW = datetime.now(UTC)
REVIEW = Review(
    id="r",
    timestamp=NOW,
    developer_uid="ada",
    judging_id="j",
    a="new",
    b="old",
    judge="judge",
    votes_per_pair=2,
    identical_pairs=1,
    failed_pairs=2,
    link=None,
)


def votes(*by_pair):
    return [
        Vote(number, f"voter {voter}", choice, NOW)
        for number, choices in enumerate(by_pair)
        for voter, choice in enumerate(choices)
    ]


def test_the_least_voted_pairs_come_first_and_finished_ones_never():
    counts = {1: 2, 2: 0, 3: 3, 4: 1, 5: 1}
    assert pairs_left(counts, voted=[5], target=3, voter="v") == [2, 4, 1]


def test_voters_start_on_different_pairs_and_each_keeps_an_order():
    counts = dict.fromkeys(range(20), 0)
    assert len({pairs_left(counts, [], 3, str(voter))[0] for voter in range(20)}) > 10
    first, *rest = pairs_left(counts, [], 3, "v")
    assert pairs_left(counts | {first: 1}, [first], 3, "v") == rest


def test_each_side_is_first_half_of_the_time():
    firsts = Counter(ReplyOrder.drawn(str(secret)).first for secret in range(1000))
    assert 450 < firsts["a"] < 550


def test_a_position_is_read_as_the_side_that_stood_there():
    order = ReplyOrder("b", "a")
    for position, choice in {"first": "b", "second": "a", "tie": "tie"}.items():
        assert (order.choice(position), order.position(choice)) == (choice, position)


def test_a_conversation_counts_once_however_many_votes_it_has():
    pairs = {0: PairScore("c", 0.75), 1: PairScore("d", None), 2: PairScore("e", 0)}
    results = tally(REVIEW, pairs, votes(["a", "a", "a", "tie"], ["b"]))
    assert (results.win_rate.rate, results.win_rate.conversations) == ((0.875 + 0) / 2, 2)
    assert (results.judge_win_rate.rate, results.judge_win_rate.conversations) == (0.75, 1)
    assert results.votes == {"a": 3, "b": 1, "tie": 1}
    assert results.progress == "5 votes from 4 voters. Pairs with 2 votes: 1 of 3."
    assert "1 pair with identical replies and 2 pairs with a failed side" in results.left_out


@pytest.mark.parametrize(
    ("choices", "verdict"),
    [
        ([], "No votes yet"),
        (["aaa"] * 9, "Too few votes to call"),
        (["aaa"] * 10, "People prefer new to old"),
        (["b"] * 18 + ["a"] * 2, "People prefer old to new"),
        (["aaaaaaaa"] * 7 + ["bbbbbbbb"] * 3, "Too close to call"),
    ],
)
def test_the_verdict(choices, verdict):
    pairs = {number: PairScore(str(number), None) for number in range(20)}
    assert tally(REVIEW, pairs, votes(*choices)).verdict == verdict


@pytest.mark.parametrize(
    ("host", "warns"),
    [("127.0.0.1", True), ("localhost", True), ("[::1]", True), ("paddock.example", False)],
)
def test_a_link_that_only_this_machine_can_open_is_pointed_out(host, warns):
    assert bool(address_warning(f"http://{host}:8400/review/x")) == warns
