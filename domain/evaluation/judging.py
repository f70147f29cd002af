"""A model judge's verdicts on stored replies. They never affect the ratings from human votes."""

from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Annotated, Literal

from pydantic import AfterValidator, Field

from domain.arena.standing import Standing
from domain.chat.conversation import Conversation
from domain.evaluation import default_ranker
from domain.ids import content_key
from domain.submission.lifecycle import Failure
from domain.submission.spec import Line, Repo
from domain.submission.submission import Outcome
from domain.values import STORABLE, Input, Value, counted

Call = Literal["a", "b", "tie", "unparseable"]
_SHARES = {"a": 1.0, "b": 0.0, "tie": 0.5}

MAX_CONVERSATIONS = 10_000
MAX_TURNS = 20
LOGGED = "logged"  # the contestant whose replies are those in the conversations
UNMEASURED = "Its accuracy is unknown until a review measures it."

Rubric = Annotated[str, Field(max_length=4000), STORABLE, AfterValidator(str.strip)]


class JudgingOptions(Input):
    submissions: tuple[Line, ...] = Field(
        default=(),
        max_length=100,
        description="Ids, or `logged`. By default, all of yours that are deployed.",
    )
    limit: int | None = Field(default=None, ge=1, description="Use only the first N conversations.")
    judge_repo: Repo | None = Field(default=None, description="A reward model (admins only).")
    rubric: Rubric | None = Field(default=None, description="What a chat judge should look for.")
    turns: int = Field(default=1, ge=1, le=MAX_TURNS, description="Replies in each conversation.")
    user: Line | None = Field(
        default=None, description="A submission that plays the user. By default, a script does."
    )

    @property
    def has_logged(self) -> bool:
        return LOGGED in self.submissions


class JudgingRequest(JudgingOptions):
    conversations: tuple[Conversation, ...] = Field(
        default=(),
        max_length=MAX_CONVERSATIONS,
        description="By default, built-in ones. For `logged`, each ends with its reply.",
    )


class Judging(Value):
    id: str
    timestamp: datetime
    developer_uid: str
    submissions: tuple[str, ...]
    conversations: tuple[str, ...]  # keys
    judge_repo: str | None
    rubric: str | None = None
    turns: int = 1
    user: str | None = None  # the submission that plays the user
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
    turn: int = 1
    both_orders: bool = False  # Otherwise the order could not matter, and it was judged once.
    forward_reason: str | None = None
    backward_reason: str | None = None

    @property
    def score(self) -> float | None:
        """a's share, averaged over both orders to cancel the judge's position bias."""
        if "unparseable" in (self.forward, self.backward):
            return None
        return (_SHARES[self.forward] + _SHARES[self.backward]) / 2

    def seen_from(self, contestant: str) -> "Ruling":
        """The same ruling, with this contestant as `a`."""
        if contestant == self.a:
            return self
        changes = {
            "a": self.b,
            "b": self.a,
            "forward": swapped(self.backward),
            "backward": swapped(self.forward),
            "forward_reason": self.backward_reason,
            "backward_reason": self.forward_reason,
        }
        return self.model_copy(update=changes)


class Consistency(Value):
    rulings: int
    unparseable: int
    order_changed: int
    order_checked: int

    @classmethod
    def of(cls, rulings: Sequence[Ruling]) -> "Consistency":
        parsed = [ruling for ruling in rulings if ruling.score is not None]
        return cls(
            rulings=len(rulings),
            unparseable=len(rulings) - len(parsed),
            order_changed=sum(ruling.forward != ruling.backward for ruling in parsed),
            order_checked=sum(ruling.both_orders for ruling in parsed),
        )

    def __str__(self) -> str:
        text = f"It gave {counted(self.rulings - self.unparseable, 'verdict')}."
        if self.order_checked:
            text += (
                f" Of the {self.order_checked:,} that were asked in both orders, "
                f"the order changed {self.order_changed:,}."
            )
        if self.unparseable:
            text += f" {self.unparseable:,} more could not be parsed and are not counted."
        return text


class JudgedBoard(Value):
    label: Literal["model-judged"] = "model-judged"
    judge: str
    accuracy: str | None = None  # the judge's, if it has been measured
    consistency: Consistency
    standings: tuple[Standing, ...]


def conversation_key(conversation: Conversation) -> str:
    return content_key("conversation", conversation.model_dump())


def conversation_seed(key: str) -> int:
    """All submissions use the same seed on a conversation, to reduce sampling noise."""
    return int(key[-12:], 16)


def logged_id(replies: Mapping[str, str]) -> str:
    """Stands for `logged` in the ledger, where another file's replies are another contestant."""
    return f"{LOGGED}:{content_key(LOGGED, dict(replies))[-12:]}"


def is_logged(contestant: str) -> bool:
    return contestant.startswith(f"{LOGGED}:")


def shown_as(contestant: str) -> str:
    return LOGGED if is_logged(contestant) else contestant


def accuracy_of(judge: str | None) -> str | None:
    return default_ranker.ACCURACY if judge == default_ranker.NAME else None


def judge_board_name(judge: str) -> str:
    return f"judge {judge}"


def swapped(call: Call) -> Call:
    opposite: dict[Call, Call] = {"a": "b", "b": "a"}
    return opposite.get(call, call)
