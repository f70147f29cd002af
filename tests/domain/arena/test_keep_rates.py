import numpy as np
import pandas as pd
import pytest

from domain.arena.keeps.rates import keep_rates

COLUMNS = ["submission_id", "pool", "position", "kept"]


def replies(*counts):
    """From (model, pool, position, kept, discarded). Each reply has a conversation of its own."""
    rows = [
        (*cell, outcome)
        for *cell, kept, discarded in counts
        for outcome in [True] * kept + [False] * discarded
    ]
    return pd.DataFrame(rows, columns=COLUMNS).assign(conversation_id=range(len(rows)))


def rates(frame):
    return {row.submission_id: row.keep_rate for row in keep_rates(frame).rows}


def test_without_replies_the_board_is_empty():
    assert keep_rates(replies()).rows == ()


def test_in_one_stratum_a_keep_rate_is_the_share_kept():
    board = keep_rates(replies(("x", "p", 1, 300, 100), ("y", "p", 1, 100, 100)))
    x, y = board.rows
    assert [(x.keep_rate, x.rank), (y.keep_rate, y.rank)] == [
        (pytest.approx(0.75), 1),
        (pytest.approx(0.5), 2),
    ]
    assert x.interval == pytest.approx((0.75 - 0.0425, 0.75 + 0.0425), abs=0.001)
    assert (y.kept, y.discarded, y.conversations, board.replies) == (100, 100, 200, 600)


def test_a_model_gains_nothing_from_a_good_position():
    first = [("x", "p", 1, 10, 90), ("y", "p", 1, 1, 9)]
    second = [("x", "p", 2, 9, 1), ("y", "p", 2, 90, 10)]
    assert rates(replies(*first, *second)) == pytest.approx({"x": 0.5, "y": 0.5})


def test_a_model_gains_nothing_from_being_awake_for_easily_pleased_users():
    morning = [("x", "xy", 1, 80, 20), ("y", "xy", 1, 90, 10)]
    evening = [("y", "yz", 1, 20, 80), ("z", "yz", 1, 30, 70)]
    assert rates(replies(*morning, *evening)) == pytest.approx({"z": 0.65, "y": 0.55, "x": 0.45})


def test_models_that_were_never_awake_together_are_not_ranked_against_each_other():
    board = keep_rates(replies(("x", "x", 1, 90, 10), ("y", "y", 1, 20, 180)))
    places = [(row.submission_id, row.group, row.rank) for row in board.rows]
    assert places == [("y", 1, 1), ("x", 2, 1)]


@pytest.mark.parametrize("counts", [(3, 0), (200, 100)])
def test_one_conversation_decides_nothing(counts):
    frame = replies(("x", "p", 1, *counts), ("y", "p", 1, *counts[::-1])).assign(conversation_id=1)
    assert [(row.interval, row.rank) for row in keep_rates(frame).rows] == [((0, 1), 1)] * 2


def test_it_agrees_with_an_outside_regression_with_clustered_errors():
    from statsmodels.formula.api import ols

    random = np.random.default_rng(0)
    conversation = random.integers(1000, size=10_000)
    pool = conversation % 2
    model = pool + random.integers(2, size=len(pool))
    position = random.integers(1, 4, size=len(pool))
    chance = 0.5 * random.random(1000)[conversation] + 0.1 * model + 0.1 * position - 0.1 * pool
    columns = (model.astype(str), pool, position, random.random(len(pool)) < chance)
    frame = pd.DataFrame(
        dict(zip(COLUMNS, columns, strict=True)) | {"conversation_id": conversation}
    )

    outside = ols("kept ~ submission_id + C(pool):C(position)", frame.astype({"kept": float}))
    fit = outside.fit(cov_type="cluster", cov_kwds={"groups": conversation})
    for row in keep_rates(frame).rows:
        everywhere = outside.exog.mean(axis=0)  # the same replies, all by this model
        for index, name in enumerate(outside.exog_names):
            if name.startswith("submission_id"):
                everywhere[index] = name.endswith(f".{row.submission_id}]")
        assert row.interval == pytest.approx(fit.t_test(everywhere).conf_int()[0], abs=0.001)
