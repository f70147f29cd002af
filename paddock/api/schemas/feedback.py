"""Feedback in the format that Chaiverse clients read."""

from collections.abc import Iterable

from domain.arena.feedback import Feedback, Thumbs
from domain.ids import content_key
from domain.values import Value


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
    def of(cls, feedback: Feedback, submission_id: str) -> "FeedbackEntry":
        """Clients split ids at underscores, and sort messages by `sent_date` as a string."""
        chat = feedback.conversation
        bot_id = "_bot_" + content_key("", chat.bot_name, chat.memory)[1:]
        # The row id takes the place of the milliseconds, which keeps conversation ids unique.
        milliseconds = int(feedback.timestamp.timestamp()) * 1000 + feedback.id % 1000
        conversation_id = f"{bot_id}_{feedback.voter}_{milliseconds}"
        uids = {"user": feedback.voter, "assistant": bot_id, "system": "system"}
        spoken = zip(chat.speakers(), chat.chat_history, strict=True)
        messages = (
            SentMessage(
                content=message.message,
                sent_date=f"{feedback.timestamp:%Y-%m-%d %H:%M:%S}.{number:06}",
                sender=Sender(name=speaker, uid=uids[chat.role_of(message)]),
                conversation_id=conversation_id,
                message_id=f"message_{number}",
            )
            for number, (speaker, message) in enumerate(spoken, start=1)
        )
        return cls(
            conversation_id=conversation_id,
            thumbs_up=feedback.thumbs_up,
            text=feedback.text,
            model_name=submission_id,
            user_id=feedback.voter,
            messages=tuple(messages),
        )


class FeedbackPage(Value):
    thumbs_up: int
    thumbs_down: int
    feedback: dict[str, FeedbackEntry]

    @classmethod
    def of(cls, submission_id: str, totals: Thumbs, page: Iterable[Feedback]) -> "FeedbackPage":
        entries = {}
        for feedback in page:
            entry = FeedbackEntry.of(feedback, submission_id)
            entries[f"{entry.conversation_id}_{int(feedback.timestamp.timestamp())}"] = entry
        return cls(thumbs_up=totals.up, thumbs_down=totals.down, feedback=entries)
