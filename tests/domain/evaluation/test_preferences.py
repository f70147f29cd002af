import random

import pytest

from domain.errors import InvalidInput
from domain.evaluation.preferences import (
    BATCH_TEXTS,
    Pair,
    batches,
    require_enough,
    split,
)
from domain.evaluation.reward_training import Report


def pairs(conversations, each=1):
    return [
        Pair.of(f"p{c}", f"good {n}", f"bad one {n}")
        for c in range(conversations)
        for n in range(each)
    ]


def scores(held, right):
    """Scores from a ranker that gets pair n right if `right(n)` is true."""
    found = {}
    for n, pair in enumerate(held):
        chosen, rejected = pair.texts
        found[chosen] = right(n)
        found[rejected] = 0.5
    return found


def test_about_a_fifth_of_the_conversations_are_held_out_each_as_a_whole():
    held = [pair for pair in pairs(1000, each=3) if pair.held_out]
    assert 500 < len(held) == 3 * len({pair.conversation for pair in held}) < 700


def test_a_prompt_that_many_conversations_share_is_only_tested_on_and_counts_once():
    rest, held = split([Pair.of("Hi", "a", "b", n) for n in range(50)] + pairs(20))
    assert "Hi" not in {pair.prompt for pair in rest}
    assert len({pair.conversation for pair in held if pair.prompt == "Hi"}) == 1


def test_too_few_votes_or_conversations_are_rejected_with_the_number_needed():
    with pytest.raises(InvalidInput, match=r"needs 200 votes.*there are 150\. Gather 50 more"):
        require_enough(pairs(150), 200)
    with pytest.raises(InvalidInput, match="needs 10 held-out conversations"):
        require_enough(pairs(5, each=50), 200)
    require_enough(pairs(200), 200)


def test_each_epoch_has_every_pair_once_in_batches_of_bounded_size():
    given = pairs(30) + pairs(1, each=100)[1:]
    made = batches(given, epochs=2)
    assert sorted((p.prompt, p.chosen) for batch in made for p in batch) == sorted(
        2 * [(p.prompt, p.chosen) for p in given]
    )
    assert max(len(batch) for batch in made) <= BATCH_TEXTS
    assert made == batches(given, epochs=2)


@pytest.mark.parametrize(
    ("conversations", "each", "new", "old", "rejection_reason"),
    [
        (100, 1, lambda n: n % 10 < 8, lambda n: n % 2, None),
        (100, 1, lambda n: n % 10 < 8, lambda n: n % 20 < 15, "not clearly above 0"),
        (100, 1, lambda n: n % 2, lambda n: 0, "better than chance"),
        (4, 25, lambda n: n < 80, lambda n: n % 2, "not clearly above 0"),  # as many, but clustered
    ],
)
def test_only_a_clear_gain_promotes(conversations, each, new, old, rejection_reason):
    held = pairs(conversations, each)
    report = Report.of(400, held, scores(held, new), scores(held, old), "the default")
    assert report.longer.value == 0
    if rejection_reason:
        assert rejection_reason in report.rejection_reason
    else:
        assert report.rejection_reason is None


def test_a_ranker_that_guesses_is_promoted_less_than_once_in_forty_times():
    held = pairs(40, each=2)
    rng = random.Random(0)

    def guess():
        return scores(held, lambda _: rng.random())

    reports = [Report.of(1, held, guess(), guess(), "") for _ in range(400)]
    assert sum(report.rejection_reason is None for report in reports) < 10
