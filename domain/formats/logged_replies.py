"""Reads the last assistant message of each record in a conversation file."""

from typing import NamedTuple, Self

from domain.chat.conversation import Conversation
from domain.formats.conversation_file import file_entries
from domain.formats.file_warnings import FileWarnings


class LoggedReply(NamedTuple):
    conversation: Conversation  # what came before the reply
    reply: str

    @classmethod
    def of(cls, chat: Conversation) -> Self:
        """Split a conversation that was read `with_reply`."""
        *history, last = chat.chat_history
        return cls(chat.model_copy(update={"chat_history": tuple(history)}), last.message)


class LoggedReplies(NamedTuple):
    replies: list[LoggedReply]  # in the file's order, with duplicates
    warnings: list[str]


def read_logged_replies(content: bytes, name: str) -> LoggedReplies:
    """A record without a reply is skipped with a warning. A file without any is an error."""
    warnings = FileWarnings(name)
    found = file_entries(content, name, warnings, with_reply=True)
    replies = [LoggedReply.of(entry.conversation) for entry in found]
    if not replies:
        raise warnings.refusal("replies")
    return LoggedReplies(replies, warnings.lines())
