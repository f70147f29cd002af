"""Compares two contestants on the same conversations."""

from collections.abc import Sequence
from datetime import datetime
from statistics import fmean
from typing import Self

from pydantic import Field

from domain.chat.conversation import Conversation
from domain.evaluation.decision import Decision, WinRate
from domain.evaluation.exchange import Exchange, Round, StoredReply
from domain.evaluation.judging import Consistency
from domain.evaluation.speed import Cost, MeasuredSpeed
from domain.submission.defect_rates import DefectRates, Diagnosis
from domain.submission.record import Record
from domain.values import Value

Answered = tuple[str, Conversation, StoredReply]  # with the key of the conversation at its start


class Replies(Value):
    """What one side's replies were like. A failed request is counted apart, and is no reply."""

    replies: int
    mean_words: float
    empty_replies: int
    truncated_prompts: int
    defects: DefectRates | None
    failed_requests: int
    first_failure: str | None
    oldest_reply: datetime | None

    @classmethod
    def of(cls, answered: Sequence[Answered]) -> "Replies":
        failures = [reply.failure for _, _, reply in answered if reply.failure]
        replies = [reply for _, _, reply in answered if not reply.failure]
        words = [len(reply.text.split()) for reply in replies]
        return Replies(
            replies=len(replies),
            mean_words=fmean(words) if words else 0,
            empty_replies=words.count(0),
            truncated_prompts=sum(bool(reply.truncated) for reply in replies),
            defects=_defect_rates(answered),
            failed_requests=len(failures),
            first_failure=failures[0] if failures else None,
            oldest_reply=min((each.timestamp for each in replies if each.timestamp), default=None),
        )


class Side(Replies):
    name: str = Field(description="A submission's id, or `logged`.")
    record: Record | None
    speed: MeasuredSpeed | None = None
    cost: Cost | None = None
    disk_bytes: int | None = None


class TurnSummary(Value):
    """Both sides at one turn of every conversation."""

    turn: int
    conversations: int
    win_rate: WinRate | None
    defective_a: int
    defective_b: int
    mean_words_a: float
    mean_words_b: float

    @classmethod
    def of(cls, turn: int, rounds: Sequence[Round]) -> Self:
        return cls(
            turn=turn,
            conversations=len(rounds),
            win_rate=WinRate.by_judge([[each] for each in rounds]),
            defective_a=sum(bool(each.a.defects) for each in rounds),
            defective_b=sum(bool(each.b.defects) for each in rounds),
            mean_words_a=fmean(len(each.a.text.split()) for each in rounds),
            mean_words_b=fmean(len(each.b.text.split()) for each in rounds),
        )


class PairVerdict(Decision):
    a: str
    b: str


class Comparison(Decision):
    a: Side
    b: Side
    judge: str | None
    judge_accuracy: str | None = Field(default=None, description="If it has been measured.")
    rubric: str | None = None
    consistency: Consistency | None
    user: str | None = Field(default=None, description="The submission that played the user.")
    turns: tuple[TurnSummary, ...] = ()
    ended_early: int = Field(default=0, description="Conversations that a failed request ended.")
    exchanges: tuple[Exchange, ...]


def summarize_turns(exchanges: Sequence[Exchange]) -> tuple[TurnSummary, ...]:
    by_turn: dict[int, list[Round]] = {}
    for exchange in exchanges:
        for turn, each in enumerate(exchange.rounds, start=1):
            if not each.failed:
                by_turn.setdefault(turn, []).append(each)
    return tuple(TurnSummary.of(turn, rounds) for turn, rounds in by_turn.items())


def _defect_rates(answered: Sequence[Answered]) -> DefectRates | None:
    diagnoses = []
    latest = None
    for key, conversation, reply in answered:
        if reply.defects is not None:
            diagnoses.append(Diagnosis(key, conversation, reply.text, reply.defects))
            latest = reply
    if latest is None:
        return None
    return DefectRates.of(diagnoses, str(latest.diagnosed_by), latest.unchecked)
