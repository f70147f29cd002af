"""Two contestants' stored replies to one conversation, with the judge's verdicts on them."""

from datetime import datetime
from typing import Literal, Self

from pydantic import Field, computed_field

from domain.chat.conversation import Conversation, Reply
from domain.chat.defects import Defect
from domain.chat.truncation import Truncation
from domain.evaluation.judging import Ruling
from domain.values import Value


class Timing(Value):
    seconds: float
    concurrency: int  # this contestant's requests in flight
    shared: bool  # Other contestants were generating at the same time.


class StoredReply(Value):
    """A contestant's reply, or why it gave none. Of a logged reply, only the text is known."""

    text: str = ""
    failure: str | None = None
    timestamp: datetime | None = None
    finish: Literal["stop", "length"] | None = None
    input_tokens: int = 0
    output_tokens: int = 0
    truncated: Truncation = Truncation()
    timing: Timing | None = None
    defects: tuple[Defect, ...] | None = None  # until it has been diagnosed
    diagnosed_by: str | None = None
    unchecked: dict[Defect, str] = Field(default_factory=dict)  # with the reason

    @classmethod
    def of(cls, reply: Reply, timing: Timing, timestamp: datetime) -> Self:
        return cls(
            text=reply.model_output,
            timestamp=timestamp,
            finish=reply.chosen.finish,
            input_tokens=reply.input_tokens,
            output_tokens=reply.chosen.tokens,
            truncated=reply.truncated,
            timing=timing,
        )

    def counting_finish(self) -> Self:
        """Replies are diagnosed by their text alone. This adds what the finish reason shows."""
        if self.finish != "length" or self.defects is None or Defect.CUT_OFF in self.defects:
            return self
        return self.model_copy(update={"defects": (Defect.CUT_OFF, *self.defects)})


class Round(Value):
    """One turn of each contestant. After the first, each follows its own earlier replies."""

    a: StoredReply
    b: StoredReply
    asked_a: str | None = Field(default=None, description="The simulated user's message to A.")
    asked_b: str | None = None
    score: float | None = Field(default=None, description="A's share of the judge's verdict.")
    reason: str | None = Field(default=None, description="The judge's, with A shown first.")
    swapped_reason: str | None = Field(
        default=None, description="The judge's with B shown first, if that changed its verdict."
    )

    @classmethod
    def of(cls, a: StoredReply, b: StoredReply, ruling: Ruling | None) -> Self:
        if a.finish and b.finish:  # Otherwise only one side would be caught at its token limit.
            a, b = a.counting_finish(), b.counting_finish()
        if ruling is None:
            return cls(a=a, b=b)
        order_changed = ruling.forward != ruling.backward
        return cls(
            a=a,
            b=b,
            score=ruling.score,
            reason=ruling.forward_reason,
            swapped_reason=ruling.backward_reason if order_changed else None,
        )

    @property
    def failed(self) -> bool:
        return bool(self.a.failure or self.b.failure)


class Exchange(Value):
    """The computed fields describe the first round."""

    key: str
    conversation: Conversation
    rounds: tuple[Round, ...]

    @computed_field  # type: ignore[prop-decorator]
    @property
    def reply_a(self) -> str:
        return self.rounds[0].a.text

    @computed_field  # type: ignore[prop-decorator]
    @property
    def reply_b(self) -> str:
        return self.rounds[0].b.text

    @computed_field  # type: ignore[prop-decorator]
    @property
    def score(self) -> float | None:
        return self.rounds[0].score

    @property
    def reason(self) -> str | None:
        return self.rounds[0].reason

    @property
    def failed(self) -> bool:
        return self.rounds[0].failed
