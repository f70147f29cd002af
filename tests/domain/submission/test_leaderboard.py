from datetime import UTC, datetime

import pytest

from domain.errors import InvalidInput
from domain.submission.leaderboard import Filters
from domain.submission.record_rules import model_size


@pytest.mark.parametrize("count", [134_515_008, 999_400_000, 999_600_000, 12_247_782_400])
def test_a_size_selects_the_models_that_are_shown_with_it(count):
    for size in ("135M", "999M", "1B", "12B"):
        low, high = Filters(size=size.lower()).parameters
        assert (low <= count < high) == (model_size(count) == size)


def test_a_range_of_sizes_may_be_open():
    assert Filters(size="7B-13B").parameters == (6.5e9, 13.5e9)
    assert Filters(size="-1B").parameters == (0, 1.5e9)


def test_an_end_date_includes_its_day_and_offsets_count():
    filters = Filters(start_date="2025-01-02T01:00:00 02:00", end_date="2025-01-02")
    assert filters.start_date == datetime(2025, 1, 1, 23, tzinfo=UTC)
    assert filters.end_date > datetime(2025, 1, 2, 23, 59, 59, tzinfo=UTC)


@pytest.mark.parametrize("field", [{"size": "big"}, {"end_date": "2025-13-01"}, {"limit": 0}])
def test_an_invalid_filter_is_named_in_the_error(field):
    with pytest.raises(InvalidInput, match=next(iter(field))):
        Filters.parse(field)
