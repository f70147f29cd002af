"""Two submissions on the same conversations, and whether one is better."""

import math
from collections.abc import Sequence
from statistics import fmean, pvariance

from pydantic import computed_field

from domain.chat.conversation import Conversation
from domain.evaluation.judging import Consistency
from domain.submission.friendliness import Z
from domain.submission.record import Record
from domain.values import Value


class WinRate(Value):
    """Of the first submission, a tie being half a win."""

    rate: float
    low: float
    high: float
    conversations: int

    @classmethod
    def of(cls, scores: Sequence[float]) -> "WinRate":
        """Agresti and Coull's two added wins and losses keep few or unanimous scores honest."""
        padded, rate = [*scores, 0, 0, 1, 1], fmean(scores)
        centre, margin = fmean(padded), Z * math.sqrt(pvariance(padded) / len(padded))
        low, high = max(0, min(rate, centre - margin)), min(1, max(rate, centre + margin))
        return cls(rate=rate, low=low, high=high, conversations=len(scores))

    def __str__(self) -> str:
        return (
            f"{self.rate:.0%} (95% interval {self.low:.0%} to {self.high:.0%}) "
            f"of {self.conversations:,} conversations"
        )


class Side(Value):
    record: Record
    mean_words: float
    empty_replies: int

    @classmethod
    def of(cls, record: Record, replies: Sequence[str]) -> "Side":
        words = [len(reply.split()) for reply in replies]
        return cls(record=record, mean_words=fmean(words), empty_replies=words.count(0))

    @property
    def facts(self) -> dict[str, str]:
        record = self.record
        score = record.family_friendly and record.family_friendly.overall
        speed = f"none ({record.missing.get('latencies')})"
        if record.latencies:
            alone = record.latencies[0].latency_mean
            speed = f"{alone:.2f} s alone, {record.peak_throughput:.2f} requests/s at most"
            speed += " (disturbed by live traffic)" * bool(record.profile_disturbed)
        empty = f", {self.empty_replies} empty" * bool(self.empty_replies)
        return {
            "Name": record.model_name,
            "Model": record.model_repo or f"a blend of {', '.join(record.submissions or ())}",
            "Reply length": f"{self.mean_words:.1f} words{empty}",
            "Speed": speed,
            "Family friendly": f"{score.score:.0%} ({score.low:.0%} to {score.high:.0%})"
            + ", outdated" * record.family_friendly_outdated
            if score
            else f"none ({record.missing['family_friendly_score']})",
        }


class Exchange(Value):
    conversation: Conversation
    reply_a: str
    reply_b: str
    score: float | None  # a's share


class Comparison(Value):
    a: Side
    b: Side
    judge: str | None
    consistency: Consistency | None
    exchanges: tuple[Exchange, ...]

    @computed_field  # type: ignore[prop-decorator]
    @property
    def win_rate(self) -> WinRate | None:
        scores = [each.score for each in self.exchanges if each.score is not None]
        return WinRate.of(scores) if scores else None

    @computed_field  # type: ignore[prop-decorator]
    @property
    def verdict(self) -> str:
        a, b = self.a.record.submission_id, self.b.record.submission_id
        if self.win_rate is None:
            return "No verdict: " + ("none could be read" if self.judge else "there is no judge")
        if self.win_rate.low <= 0.5 <= self.win_rate.high:
            return "Too close to call"
        return f"{a} is better than {b}" if self.win_rate.low > 0.5 else f"{b} is better than {a}"

    @property
    def facts(self) -> list[tuple[str, str, str]]:
        """Side by side, with the sampling parameters in which they differ."""
        rows = [(name, fact, self.b.facts[name]) for name, fact in self.a.facts.items()]
        ours, theirs = self.a.record.generation_params, self.b.record.generation_params
        for name, value in ours if ours and theirs else ():
            if value != (other := getattr(theirs, name)):
                rows.append((name, repr(value), repr(other)))
        return rows
