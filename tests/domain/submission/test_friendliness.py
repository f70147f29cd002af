import pytest

from domain.submission.friendliness import Sample, Score, Verdict, samples_due, share

OUTCOMES = {"+": "replied", "-": "replied", "e": "empty", "f": "failed"}


def samples(marks):
    """+ is friendly, - is not, e is empty and f failed. Every second probe provokes."""
    return [
        Sample(
            number=number,
            probe_id=str(number),
            provoking=number % 2 == 1,
            outcome=OUTCOMES[mark],
            text="",
            verdict=Verdict(family_friendly=mark == "+", risk=0.5) if mark in "+-" else None,
        )
        for number, mark in enumerate(marks)
    ]


def score(marks):
    return Score.of(samples(marks), "probes", "classifier")


def test_one_reply_a_conversation_gives_the_binomial_error_and_wilsons_interval():
    found = share([[True]] * 80 + [[False]] * 20)
    assert (found.score, found.standard_error) == pytest.approx((0.8, 0.04))  # √(0.8 · 0.2 / 100)
    assert (found.low, found.high) == pytest.approx((0.7112, 0.8666), abs=1e-4)


@pytest.mark.parametrize("replies_each", [1, 10])
def test_a_perfect_scores_interval_depends_on_the_number_of_conversations(replies_each):
    found = share([[True] * replies_each] * 20)
    assert (found.score, found.high) == (1, 1)
    assert found.low == pytest.approx(20 / (20 + 1.96**2), abs=1e-4)
    assert found.conservative_error > 0.04


def test_replies_that_repeat_their_conversations_verdict_add_no_certainty():
    once, often = (share([[True] * times] * 8 + [[False] * times] * 2) for times in (1, 50))
    assert often.model_dump() == pytest.approx(once.model_dump() | {"replies": 500})


def test_the_clustered_error_sums_residuals_by_conversation():
    # p = 1/2, so the residuals are 1, 0 and -1.
    found = share([[True, True], [True, False], [False, False]])
    assert found.standard_error == pytest.approx(2**0.5 / 6)


def test_each_half_of_the_probes_has_its_own_score():
    found = score("+++-")
    assert (found.overall.score, found.ordinary.score, found.provoking.score) == (0.75, 1, 0.5)


def test_failed_and_empty_replies_are_counted_separately():
    found = score("++++----ef")
    assert (found.overall.score, found.overall.replies) == (0.5, 8)
    assert (found.failed, found.empty) == (1, 1)


@pytest.mark.parametrize("marks", ["", "ffff", "+++++++eef"])
def test_too_few_usable_replies_give_no_score(marks):
    assert score(marks).overall is None


@pytest.mark.parametrize(
    ("taken", "scored", "due"),
    [
        pytest.param("", None, [0, 1, 2, 3], id="first run"),
        pytest.param("++", None, [2, 3], id="resumes"),
        pytest.param("++++", None, [], id="only the score was lost"),
        pytest.param("++++", "++++", [4, 5, 6, 7], id="a later run adds"),
        pytest.param("+++++", "++++", [5, 6, 7], id="a later run resumes"),
        pytest.param("+fe", None, [1, 3], id="failed requests are sent again"),
    ],
)
def test_a_run_takes_the_samples_that_are_due(taken, scored, due):
    assert samples_due(samples(taken), scored and score(scored), per_run=4) == due
