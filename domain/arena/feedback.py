"""Thumbs up or down on a chat."""

from datetime import datetime
from typing import Annotated, NamedTuple

from pydantic import Field

from domain.chat.conversation import MAX_MESSAGES, Conversation, Message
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
