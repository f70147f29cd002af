"""A chat in the console's arena or playground, and the steps that it can take.

A message is stored first, and answered later:

    ready ── with_message ──> waiting ── with_battle, with_reply ──> ready (after the vote, if any)
      ^                        │   ^
      └─── taken_back ─────────┘   └── with_setback, asked_again
"""

from datetime import datetime, timedelta
from typing import Annotated, Literal, NamedTuple, Self

from pydantic import Field

from domain.arena.battle import Battle
from domain.chat.conversation import Conversation, Reply
from domain.errors import Conflict, InvalidInput
from domain.values import Value

CHAT_LIFETIME = timedelta(days=30)  # since its last change

ChatId = Annotated[str, Field(pattern=r"^[0-9a-f]{32}$")]


class Setback(Value):
    """Why the last message has no reply yet."""

    kind: Literal["waking", "busy", "too_few_models", "failed"]
    detail: str = ""


class BattleKey(Value):
    id: str
    opener: str  # It stays an anonymous visitor's after they sign in.


class Chat(Value):
    id: str
    submission_id: str | None = None  # None in the arena
    conversation: Conversation
    turn: int = 0  # counts the requests for a reply, so that a stale form or reply is recognized
    sent: str = ""  # the message that began this turn
    waiting: bool = False
    setback: Setback | None = None
    battle: BattleKey | None = None  # The next message adds its winner to the conversation.
    reply: Reply | None = None
    thumbs_up: bool | None = None
    draft: str = ""
    warnings: tuple[str, ...] = ()  # about the file that it started from

    @property
    def has_failed(self) -> bool:
        return self.setback is not None and self.setback.kind == "failed"

    @property
    def needs_reply(self) -> bool:
        """After a failure, it is for the user to try again."""
        return self.waiting and not self.has_failed

    def with_message(self, message: str, turn: int, battle: Battle | None) -> Self:
        """`turn` is the one that the sender saw. Sending the same form twice changes nothing."""
        if not message:
            raise InvalidInput("Write a message first.")
        if "\0" in message:
            raise InvalidInput("Your message has a NUL character.", "Remove it, and send again.")
        if turn != self.turn and message == self.sent:
            return self
        if turn != self.turn:
            raise Conflict("This chat has moved on in another tab.", "Read it, and send again.")
        if self.waiting:
            raise Conflict("Your last message has no reply yet.", "Send this one after it.")
        if self.battle and not (battle and battle.label):
            raise Conflict("Vote on the two replies first.", "Then send your message.")
        before = battle.answered if battle else self.conversation
        return self._next_turn(before.followed_by("user", message), waiting=True, sent=message)

    def asked_again(self) -> Self:
        """Start over on the last message: its reply failed, or its battle expired."""
        return self._next_turn(self.conversation, waiting=True, sent=self.sent)

    def taken_back(self) -> Self:
        """Turn the unanswered message into a draft."""
        *history, last = self.conversation.chat_history
        before = self.conversation.model_copy(update={"chat_history": tuple(history)})
        return self._next_turn(before, draft=last.message)

    def with_setback(self, setback: Setback) -> Self:
        return self.model_copy(update={"setback": setback})

    def with_battle(self, battle: Battle) -> Self:
        return self._answered(battle=BattleKey(id=battle.id, opener=battle.developer_uid))

    def with_reply(self, reply: Reply) -> Self:
        answered = self.conversation.followed_by(self.conversation.bot_name, reply.model_output)
        return self._answered(conversation=answered, reply=reply)

    def with_thumbs(self, up: bool, turn: int) -> Self:
        if turn != self.turn or self.waiting:
            raise Conflict("This chat has moved on in another tab, so that rating was not saved.")
        return self.model_copy(update={"thumbs_up": up})

    def _answered(self, **changes: object) -> Self:
        return self.model_copy(update={"waiting": False, "setback": None, **changes})

    def _next_turn(self, conversation: Conversation, **fields: object) -> Self:
        kept = {"id": self.id, "submission_id": self.submission_id, "conversation": conversation}
        return self.model_validate({**kept, "turn": self.turn + 1, **fields})


class ChatSummary(NamedTuple):
    id: str
    title: str
    preview: str
    updated: datetime


class RefusedForm(Value):
    """What the page that follows the redirect shows of it."""

    status: int
    field: str
    message: str
    values: dict[str, str]
