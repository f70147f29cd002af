"""A model judge's verdicts on stored replies. They never affect the ratings from human votes."""

from collections.abc import Sequence
from datetime import datetime
from typing import Literal

from pydantic import Field

from domain.arena.standing import Standing
from domain.chat.conversation import Conversation
from domain.ids import content_key
from domain.submission.lifecycle import Failure
from domain.submission.spec import Line, Repo
from domain.submission.submission import Outcome
from domain.values import Input, Value

Call = Literal["a", "b", "tie", "unparseable"]
_SHARES = {"a": 1.0, "b": 0.0, "tie": 0.5}

MAX_CONVERSATIONS = 10_000
NO_JUDGE = (
    "Name a reward model with --judge REPO or the setting judge_repo, or a chat model with the "
    "settings judge_url and judge_model."
)


class JudgingOptions(Input):
    submissions: tuple[Line, ...] = Field(
        default=(), max_length=100, description="By default, all of yours that are deployed."
    )
    limit: int | None = Field(default=None, ge=1, description="Use only the first N conversations.")
    judge_repo: Repo | None = Field(default=None, description="A reward model (admins only).")


class JudgingRequest(JudgingOptions):
    conversations: tuple[Conversation, ...] = Field(
        default=(), max_length=MAX_CONVERSATIONS, description="By default, built-in ones."
    )


class Judging(Value):
    id: str
    timestamp: datetime
    developer_uid: str
    submissions: tuple[str, ...]
    conversations: tuple[str, ...]  # keys
    judge_repo: str | None
    judge: str | None = None  # its pinned name, once that is known
    outcome: Outcome = Outcome.QUEUED
    detail: str = ""
    failure: Failure | None = None


class Ruling(Value):
    """The judge's verdicts on one conversation: with `a` shown first, and with `b` shown first."""

    conversation: str
    a: str
    b: str
    forward: Call
    backward: Call

    @property
    def score(self) -> float | None:
        """a's share, averaged over both orders to cancel the judge's position bias."""
        if "unparseable" in (self.forward, self.backward):
            return None
        return (_SHARES[self.forward] + _SHARES[self.backward]) / 2


class Consistency(Value):
    rulings: int
    unparseable: int
    order_changed: int

    @classmethod
    def of(cls, rulings: Sequence[Ruling]) -> "Consistency":
        parsed = [ruling for ruling in rulings if ruling.score is not None]
        changed = sum(ruling.forward != ruling.backward for ruling in parsed)
        return cls(
            rulings=len(rulings), unparseable=len(rulings) - len(parsed), order_changed=changed
        )

    def __str__(self) -> str:
        parsed = self.rulings - self.unparseable
        text = f"The order of the replies changed {self.order_changed:,} of {parsed:,} verdicts."
        if self.unparseable:
            text += f" {self.unparseable:,} more could not be parsed and are not counted."
        return text


class JudgedBoard(Value):
    label: Literal["model-judged"] = "model-judged"
    judge: str
    consistency: Consistency
    standings: tuple[Standing, ...]


def conversation_key(conversation: Conversation) -> str:
    return content_key("conversation", conversation.model_dump())


def conversation_seed(key: str) -> int:
    """All submissions use the same seed on a conversation, to reduce sampling noise."""
    return int(key[-12:], 16)


def judge_board_name(judge: str) -> str:
    return f"judge {judge}"


def swapped(call: Call) -> Call:
    opposite: dict[Call, Call] = {"a": "b", "b": "a"}
    return opposite.get(call, call)
