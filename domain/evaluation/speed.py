"""A contestant's speed and cost. A speed means something only with the load it was measured at."""

from collections.abc import Sequence
from statistics import fmean
from typing import Self

from domain.evaluation.exchange import StoredReply
from domain.submission.record import Record
from domain.values import Value

REPLIES = 1000  # that a cost is for


class MeasuredSpeed(Value):
    tokens_per_second: float | None  # of one reply, including the time for its prompt
    seconds_per_reply: float
    replies_per_second: float
    load: str
    controlled: bool  # Nothing else was running, and the lengths were fixed.

    @classmethod
    def of(cls, record: Record, replies: Sequence[StoredReply]) -> Self | None:
        """From the profile if there is one, and otherwise from the comparison's own requests."""
        return cls._profiled(record) or cls._observed(replies)

    @classmethod
    def _profiled(cls, record: Record) -> Self | None:
        if record.submission_type != "basic" or not record.latencies:
            return None
        latency = record.latencies[0].latency_mean
        load = (
            f"profiled on {', '.join(record.gpu_counts or ())}, with {record.max_input_tokens:,} "
            f"tokens in and {record.max_output_tokens:,} out"
        )
        if record.profile_disturbed:
            load += ", and disturbed by live traffic"
        return cls(
            tokens_per_second=(record.max_output_tokens or 0) / latency,
            seconds_per_reply=latency,
            replies_per_second=max(level.throughput for level in record.latencies),
            load=load,
            controlled=not record.profile_disturbed,
        )

    @classmethod
    def _observed(cls, replies: Sequence[StoredReply]) -> Self | None:
        timed = [(each.output_tokens, each.timing) for each in replies if each.timing]
        if not timed:
            return None
        seconds = fmean(timing.seconds for _, timing in timed)
        concurrency = fmean(timing.concurrency for _, timing in timed)
        load = f"observed on these conversations, at concurrency {concurrency:.0f}"
        if any(timing.shared for _, timing in timed):
            load += ", beside other contestants"
        return cls(
            tokens_per_second=fmean(tokens for tokens, _ in timed) / seconds or None,
            seconds_per_reply=seconds,
            replies_per_second=concurrency / seconds,
            load=load,
            controlled=False,
        )

    def comparable_with(self, other: Self) -> bool:
        return self.controlled and other.controlled and self.load == other.load

    def __str__(self) -> str:
        text = f"{self.seconds_per_reply:.2f} s a reply"
        if self.tokens_per_second:
            text = f"{self.tokens_per_second:.1f} tokens/s, {text}"
        return f"{text}, up to {self.replies_per_second:.2f} replies/s"


class Cost(Value):
    """In dollars, for a thousand replies."""

    dollars: float | None
    basis: str  # or why there is no figure

    @classmethod
    def of_gpus(cls, hourly: float, speed: MeasuredSpeed | None) -> Self:
        if speed is None:
            return cls(dollars=None, basis="its speed has not been measured")
        hours = REPLIES / speed.replies_per_second / 3600
        basis = f"${hourly:g} an hour, always busy at {speed.replies_per_second:.2f} replies/s"
        return cls(dollars=hourly * hours, basis=basis)

    @classmethod
    def of_tokens(cls, per_input: float, per_output: float, replies: Sequence[StoredReply]) -> Self:
        """The prices are for a million tokens."""
        counted = [each for each in replies if each.input_tokens]
        if not counted:
            return cls(dollars=None, basis="the endpoint does not count tokens")
        tokens_in = fmean(each.input_tokens for each in counted)
        tokens_out = fmean(each.output_tokens for each in counted)
        return cls(
            dollars=(tokens_in * per_input + tokens_out * per_output) * REPLIES / 1e6,
            basis=f"{tokens_in:,.0f} tokens in and {tokens_out:,.0f} out, on average",
        )

    def __str__(self) -> str:
        amount = "none" if self.dollars is None else f"${self.dollars:,.3g}"
        return f"{amount} ({self.basis})"
