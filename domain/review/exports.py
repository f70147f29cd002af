"""A review's votes and a judge's verdicts, as rows of preference data."""

from collections.abc import Iterator
from datetime import datetime
from typing import Literal

from domain.arena.battle import Preference
from domain.chat.formatter import Formatter
from domain.chat.prompt import render
from domain.evaluation.comparison import Comparison
from domain.evaluation.judging import conversation_key
from domain.review.review import Pair, Review, Vote
from domain.review.selection import differing


class JudgedPreference(Preference):
    """A judge's verdict. `voter` names the judge too, in case the other columns are dropped."""

    label: Literal["model-judged"] = "model-judged"
    judge: str
    score: float  # the chosen reply's share: 0.75 if it won in one order and tied in the other
    reason: str
    chosen_letter: Literal["A", "B"]  # what the reason calls the chosen reply


def vote_preference(review: Review, pair: Pair, vote: Vote) -> Preference:
    sides = [(review.a, pair.reply_a), (review.b, pair.reply_b)]
    return Preference.between(
        sides if vote.choice == "a" else sides[::-1],
        render(Formatter(), pair.conversation),
        conversation_id=pair.conversation_id,
        voter=vote.voter,
        timestamp=vote.timestamp,
    )


def judged_preferences(
    comparison: Comparison, formatter: Formatter, timestamp: datetime
) -> Iterator[JudgedPreference]:
    """The exchanges in which the judge preferred a reply."""
    for each in differing(comparison):
        if each.score is None or each.score == 0.5:
            continue
        sides = [(comparison.a.name, each.reply_a), (comparison.b.name, each.reply_b)]
        yield JudgedPreference.between(
            sides if each.score > 0.5 else sides[::-1],
            render(formatter, each.conversation),
            conversation_id=conversation_key(each.conversation),
            voter=f"judge {comparison.judge}",
            timestamp=timestamp,
            judge=comparison.judge,
            score=max(each.score, 1 - each.score),
            reason=each.reason or "",
            chosen_letter="A" if each.score > 0.5 else "B",
        )
