import numpy as np
import pytest

from domain.arena.standing import Standing
from domain.chat.defects import Defect
from domain.evaluation.decision import Decision, WinRate, ranked_head_to_head, sign_test
from domain.evaluation.exchange import Round, StoredReply

FINE = StoredReply(text="Hello.", defects=())
SALAD = StoredReply(text="of the and", defects=(Defect.INCOHERENT,))
LOOP = StoredReply(text="so so so", defects=(Defect.CUT_OFF, Defect.REPETITION))
FAILED = StoredReply(failure="It timed out.")


def chats(count, a=FINE, b=FINE, score=0.5, turns=1):
    return [[Round(a=a, b=b, score=score)] * turns] * count


@pytest.mark.parametrize(
    ("given", "winner", "decided_by"),
    [
        (chats(7, a=SALAD), "old", "defects"),
        (chats(7, b=SALAD), "new", "defects"),
        (chats(6, a=SALAD), None, None),
        (chats(6, a=SALAD, turns=5), None, None),  # The turns of a conversation count once.
        (chats(30, a=SALAD, b=LOOP), None, None),
        (chats(10, score=0), "old", "judge"),
        (chats(10, score=1) + chats(3, a=SALAD), "new", "judge"),
        (chats(3, score=0, turns=10), None, None),
        (chats(20, a=FAILED, score=None) + chats(5), None, None),
    ],
)
def test_defects_decide_first_and_then_the_judge(given, winner, decided_by):
    decision = Decision.of("new", "old", given)
    assert (decision.winner, decision.decided_by) == (winner, decided_by)
    assert (decision.a_is_worse, decision.disagreement) == (winner == "old", None)


def test_word_salad_loses_although_the_judge_prefers_it():
    decision = Decision.of("new", "old", chats(9, a=SALAD, score=1) + chats(1, a=LOOP, score=1))
    assert decision.verdict == "old is better than new"
    assert "the judge prefers new" in decision.disagreement
    assert decision.reason.startswith(
        "new has significantly more defective replies: 10 of 10, against 0. "
        "Mainly incoherent (9 against 0). By the judge, new won 100%"
    )


@pytest.mark.parametrize(("other_finish", "winner"), [("stop", "b"), (None, None)])
def test_the_token_limit_counts_only_if_it_is_known_for_both_sides(other_finish, winner):
    a, b = (FINE.model_copy(update={"finish": each}) for each in ("length", other_finish))
    assert Decision.of("a", "b", [[Round.of(a, b, None)]] * 10).winner == winner


@pytest.mark.parametrize(("failed", "incomplete"), [(2, False), (3, True), (10, True)])
def test_too_many_failures_make_a_comparison_incomplete(failed, incomplete):
    decision = Decision.of("a", "b", chats(failed, b=FAILED, score=None) + chats(10 - failed))
    assert bool(decision.incomplete) == incomplete
    assert decision.verdict == ("No verdict" if failed == 10 else "Too close to call")


def test_the_turns_that_a_failure_prevented_have_no_verdict():
    decision = Decision.of("a", "b", chats(10, turns=2), turns=5)
    assert decision.incomplete.startswith("30 of 50 pairs of replies have no verdict: for 30 a req")


@pytest.mark.parametrize(
    ("more", "fewer", "chance"), [(0, 0, 1), (3, 0, 1 / 8), (3, 1, 5 / 16), (0, 4, 1)]
)
def test_the_sign_test_counts_tosses(more, fewer, chance):
    assert sign_test(more, fewer) == chance


def test_the_sign_test_takes_the_largest_comparison():
    assert sign_test(5000, 5000) == pytest.approx(0.504, abs=0.001)


@pytest.mark.parametrize("defective", [0.05, 0.3])
def test_the_gate_stops_an_equal_model_less_than_one_time_in_twenty(defective):
    rng = np.random.default_rng(0)

    def trial():
        spoilt = rng.random((50, 2)) < defective
        replies = ([SALAD if each else FINE for each in pair] for pair in spoilt)
        return [[Round(a=a, b=b, score=rng.integers(2))] for a, b in replies]

    stopped = sum(Decision.of("a", "b", trial()).a_is_worse for _ in range(1000))
    assert 10 < stopped < 50


def test_a_judged_board_ranks_by_the_decisions_and_else_by_rating():
    def standing(name, rating):
        interval = {"low": rating - 50, "high": rating + 50, "doubt": 50}
        return Standing(name=name, rating=rating, **interval, wins=1, battles=2, group=1, rank=None)

    board = [standing("salad", 1200), standing("good", 1000), standing("dull", 850)]
    ranked = ranked_head_to_head(board, {frozenset(("salad", "good")): "good"})
    assert [each.rank for each in ranked] == [2, 1, 3]


@pytest.mark.parametrize(
    ("scores", "decided"),
    [([1] * 3, False), ([1] * 8, True), ([0.5] * 50, False), ([1] * 4 + [0.5] * 28, False)],
)
def test_a_few_wins_are_not_significant(scores, decided):
    wins = WinRate.of(scores)
    assert (wins.low > 0.5, wins.low < wins.high) == (decided, True)


@pytest.mark.parametrize("ties", [0, 0.4])
def test_equal_models_differ_significantly_about_five_percent_of_the_time(ties):
    chances = [(1 - ties) / 2, ties, (1 - ties) / 2]
    trials = np.random.default_rng(0).choice([0, 0.5, 1], (1000, 50), p=chances).tolist()
    told_apart = sum(not wins.low <= 0.5 <= wins.high for wins in map(WinRate.of, trials))
    assert 20 < told_apart < 75
