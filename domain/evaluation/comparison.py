"""Compares two submissions on the same conversations."""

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
    """The first submission's win rate. A tie counts as half a win."""

    rate: float
    low: float
    high: float
    conversations: int

    @classmethod
    def of(cls, scores: Sequence[float]) -> "WinRate":
        """Agresti-Coull interval: two added wins and losses widen it for few or equal scores."""
        rate = fmean(scores)
        padded = [*scores, 0, 0, 1, 1]
        centre = fmean(padded)
        margin = Z * math.sqrt(pvariance(padded) / len(padded))
        low = max(0, min(rate, centre - margin))
        high = min(1, max(rate, centre + margin))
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
        length = f"{self.mean_words:.1f} words"
        if self.empty_replies:
            length += f", {self.empty_replies} empty"
        return {
            "Name": record.model_name,
            "Model": record.model_repo or f"a blend of {', '.join(record.submissions or ())}",
            "Reply length": length,
            "Speed": _describe_speed(record),
            "Family friendly": _describe_friendliness(record),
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
            reason = "no judge answer could be parsed" if self.judge else "there is no judge"
            return f"No verdict: {reason}"
        if self.win_rate.low <= 0.5 <= self.win_rate.high:
            return "Too close to call"
        return f"{a} is better than {b}" if self.win_rate.low > 0.5 else f"{b} is better than {a}"

    @property
    def facts(self) -> list[tuple[str, str, str]]:
        """Rows of (label, a, b), including the sampling parameters that differ."""
        rows = [(name, fact, self.b.facts[name]) for name, fact in self.a.facts.items()]
        params_a = self.a.record.generation_params
        params_b = self.b.record.generation_params
        if params_a and params_b:
            for name, value_a in params_a:
                value_b = getattr(params_b, name)
                if value_a != value_b:
                    rows.append((name, repr(value_a), repr(value_b)))
        return rows


def _describe_speed(record: Record) -> str:
    if not record.latencies:
        return f"none ({record.missing.get('latencies')})"
    latency = record.latencies[0].latency_mean
    text = f"Latency {latency:.2f} s at concurrency 1; peak {record.peak_throughput:.2f} requests/s"
    if record.profile_disturbed:
        text += " (disturbed by live traffic)"
    return text


def _describe_friendliness(record: Record) -> str:
    share = record.family_friendly and record.family_friendly.overall
    if not share:
        return f"none ({record.missing['family_friendly_score']})"
    text = f"{share.score:.0%} ({share.low:.0%} to {share.high:.0%})"
    if record.family_friendly_outdated:
        text += ", outdated"
    return text
