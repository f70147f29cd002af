"""Thumbs up or down on a chat, and the shape in which Chaiverse clients read them."""

from collections.abc import Iterable
from datetime import datetime
from typing import Annotated, NamedTuple

from pydantic import Field

from domain.chat.conversation import MAX_MESSAGES, Conversation, Message
from domain.ids import content_key
from domain.values import STORABLE, Name, Value


class Thumbs(NamedTuple):
    up: int = 0
    down: int = 0


class FeedbackRequest(Conversation):
    """Feedback on a chat whose last message is the submission's reply."""

    chat_history: tuple[Message, ...] = Field(
        min_length=1, max_length=MAX_MESSAGES, description="Oldest first."
    )
    thumbs_up: bool
    text: Annotated[str, Field(max_length=10_000), STORABLE] | None = Field(
        default=None, description="The user's comment."
    )
    user_id: Name = Field(default="", description="The user's id in your app.")

    @property
    def conversation(self) -> Conversation:
        return Conversation(**self.model_dump(include=set(Conversation.model_fields)))


class Feedback(Value):
    id: int
    timestamp: datetime
    voter: str  # a pseudonym
    conversation: Conversation
    thumbs_up: bool
    text: str | None


class Sender(Value):
    name: str
    uid: str


class SentMessage(Value):
    content: str
    deleted: bool = False
    sent_date: str
    sender: Sender
    conversation_id: str
    message_id: str


class FeedbackEntry(Value):
    conversation_id: str
    thumbs_up: bool
    text: str | None
    model_name: str
    public: bool = True
    user_id: str
    messages: tuple[SentMessage, ...]

    @classmethod
    def of(cls, given: Feedback, submission_id: str) -> "FeedbackEntry":
        """Clients split ids at underscores, and sort messages by their dates as text."""
        chat = given.conversation
        bot = "_bot_" + content_key("", chat.bot_name, chat.memory)[1:]
        # The row id replaces the milliseconds, to keep conversation ids unique.
        name = f"{bot}_{given.voter}_{int(given.timestamp.timestamp()) * 1000 + given.id % 1000}"
        user = Sender(name=chat.user_name, uid=given.voter)
        character = Sender(name=chat.bot_name, uid=bot)
        messages = (
            SentMessage(
                content=message.message,
                sent_date=f"{given.timestamp:%Y-%m-%d %H:%M:%S}.{number:06}",
                sender=user if chat.is_users(message) else character,
                conversation_id=name,
                message_id=f"message_{number}",
            )
            for number, message in enumerate(chat.chat_history, start=1)
        )
        return cls(
            conversation_id=name,
            thumbs_up=given.thumbs_up,
            text=given.text,
            model_name=submission_id,
            user_id=given.voter,
            messages=tuple(messages),
        )


class FeedbackPage(Value):
    thumbs_up: int
    thumbs_down: int
    feedback: dict[str, FeedbackEntry]

    @classmethod
    def of(cls, submission_id: str, totals: Thumbs, page: Iterable[Feedback]) -> "FeedbackPage":
        entries = {}
        for given in page:
            entry = FeedbackEntry.of(given, submission_id)
            entries[f"{entry.conversation_id}_{int(given.timestamp.timestamp())}"] = entry
        return cls(thumbs_up=totals.up, thumbs_down=totals.down, feedback=entries)
