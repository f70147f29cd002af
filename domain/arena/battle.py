"""A battle: two anonymous submissions each write the next reply in one conversation."""

from collections.abc import Sequence
from datetime import datetime
from typing import Any, Self

from pydantic import Field, model_validator

from domain.arena.votes import Label
from domain.chat.conversation import Conversation
from domain.chat.formatter import Formatter
from domain.chat.prompt import render
from domain.chat.truncation import Truncation
from domain.errors import Conflict
from domain.values import Input, Name, Text, Value


class BattleRequest(Conversation):
    """Either a conversation, or `after` and `message` to continue an earlier battle."""

    user_id: Name = Field(default="", description="The voter's user id in your app.")
    conversation_id: Name | None = Field(
        default=None, description="Groups the turns of a conversation whose history you keep."
    )
    after: Name | None = Field(default=None, description="The id of a battle that has a vote.")
    message: Text | None = Field(default=None, description="The user's next message.")

    @model_validator(mode="after")
    def _check_continuation(self) -> Self:
        if self.continue_final_message:
            raise ValueError("a battle compares new replies: leave out continue_final_message")
        if self.after is None:
            return self
        if self.message is None:
            raise ValueError("with `after`, send the user's next `message`")
        extra = sorted(self.model_fields_set - {"after", "message", "user_id"})
        if extra:
            raise ValueError(f"with `after`, {extra[0]} comes from that battle: leave it out")
        return self

    @property
    def conversation(self) -> Conversation:
        opening = Conversation(**self.model_dump(include=set(Conversation.model_fields)))
        return opening if self.message is None else opening.followed_by("user", self.message)


class Ballot(Input):
    vote: Label


class BlindBattle(Value):
    """What the voter sees before voting."""

    battle_id: str
    reply_a: str
    reply_b: str


class DecidedBattle(BlindBattle):
    vote: Label
    submission_a: str
    submission_b: str
    # Budgets differ between submissions, so these would identify them before the vote.
    truncated_a: Truncation = Truncation()
    truncated_b: Truncation = Truncation()


class Battle(Value):
    id: str
    timestamp: datetime
    developer_uid: str
    voter: str  # a pseudonym
    conversation_id: str
    conversation: Conversation
    a: str
    b: str
    reply_a: str
    reply_b: str
    truncated_a: Truncation = Truncation()
    truncated_b: Truncation = Truncation()
    label: Label | None = None

    @property
    def blind(self) -> BlindBattle:
        return BlindBattle(battle_id=self.id, reply_a=self.reply_a, reply_b=self.reply_b)

    @property
    def decided(self) -> DecidedBattle:
        if self.label is None:
            raise Conflict(f"The battle {self.id} has no vote yet.", "Vote first.")
        return DecidedBattle(
            **dict(self.blind),
            vote=self.label,
            submission_a=self.a,
            submission_b=self.b,
            truncated_a=self.truncated_a,
            truncated_b=self.truncated_b,
        )

    @property
    def answered(self) -> Conversation:
        """The conversation plus the winning reply. A tie uses `a`, since sides are random."""
        chosen = self.reply_b if self.decided.vote == "b" else self.reply_a
        return self.conversation.followed_by(self.conversation.bot_name, chosen)

    def continued(self, message: str) -> Conversation:
        return self.answered.followed_by("user", message)


class Preference(Value):
    """A row for TRL's DPO trainer, which joins `prompt` to `chosen` and to `rejected`."""

    prompt: str
    chosen: str
    rejected: str
    chosen_submission: str
    rejected_submission: str
    conversation_id: str
    voter: str
    timestamp: datetime

    @classmethod
    def of(cls, battle: Battle, formatter: Formatter) -> Self:
        sides = [(battle.a, battle.reply_a), (battle.b, battle.reply_b)]
        return cls.between(
            sides if battle.label == "a" else sides[::-1],
            render(formatter, battle.conversation),
            conversation_id=battle.conversation_id,
            voter=battle.voter,
            timestamp=battle.timestamp,
        )

    @classmethod
    def between(cls, sides: Sequence[tuple[str, str]], prompt: str, **fields: Any) -> Self:
        """`sides` holds the name and the reply of the winner, and then of the loser."""
        (winner, chosen), (loser, rejected) = sides
        # The model generated this space, and the replica stripped it.
        space = " " if prompt.endswith(":") else ""
        return cls(
            prompt=prompt,
            chosen=space + chosen,
            rejected=space + rejected,
            chosen_submission=winner,
            rejected_submission=loser,
            **fields,
        )
