"""Collects a judge's verdicts as preference data."""

from collections.abc import Iterator
from itertools import combinations

from domain.chat.formatter import Formatter
from domain.evaluation.judging import Judging
from domain.ids import content_key
from domain.review.exports import JudgedPreference, judged_preferences
from domain.submission.submission import Developer, Outcome
from services.context import Context
from services.evaluation.comparisons import load_comparison

_IDENTITY = {"judge", "conversation_id", "chosen", "rejected"}


def of_judging(
    context: Context, judging: Judging, formatter: Formatter, involving: str | None = None
) -> Iterator[JudgedPreference]:
    for pair in combinations(judging.submissions, 2):
        if involving is None or involving in pair:
            comparison = load_comparison(context, judging.model_copy(update={"submissions": pair}))
            yield from judged_preferences(comparison, formatter, judging.timestamp)


def of_developer(
    context: Context, developer: Developer, formatter: Formatter, involving: str | None = None
) -> Iterator[JudgedPreference]:
    """Conversations belong to whoever had them judged, not to the contestants' developers.

    Runs share verdicts, so each verdict is given only once.
    """
    seen = set()
    for judging in _completed(context, developer):
        for row in of_judging(context, judging, formatter, involving):
            key = content_key("verdict", row.model_dump(include=_IDENTITY))
            if key not in seen:
                seen.add(key)
                yield row


def _completed(context: Context, developer: Developer) -> Iterator[Judging]:
    offset = 0
    while page := context.ledger.judge_runs.recent(developer, offset=offset):
        yield from (each for each in page if each.outcome is Outcome.COMPLETED)
        offset += len(page)
