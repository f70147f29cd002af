"""Reads SillyTavern's chat logs: a header record, and then a record for each message."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from domain.chat.conversation import MAX_MESSAGES, Conversation, Message, Role
from domain.chat.turns import Turn
from domain.errors import InvalidInput
from domain.formats.fields import Fields, as_text
from domain.formats.file_warnings import FileWarnings
from domain.formats.macros import Macros
from domain.formats.messages import MESSAGES_KEYS, kept_conversation, kept_count

_ATTACHMENTS = ("image", "file", "files", "media")


@dataclass
class ChatLog:
    place: str
    header: Fields
    messages: list[tuple[str, Fields]] = field(default_factory=list)  # each with its place

    def conversation(
        self, warnings: FileWarnings, note: Callable[[str], None], with_reply: bool = False
    ) -> Conversation:
        turns = []
        for place, message in self.messages:
            with warnings.skipping(place):
                turn = _turn(message)
                # Validated here, so that one bad message does not refuse the whole log.
                Message.parse({"sender": turn.name or "", "message": turn.content})
                turns.append(turn)
                if any(map(message.nested("extra").get, _ATTACHMENTS)):
                    warnings.note(place, "the message's attachment is left out.")
        excess = kept_count([turn.role for turn in turns], with_reply) - MAX_MESSAGES
        if excess > 0:
            note(f"only the newest {MAX_MESSAGES:,} messages are used.")
            turns = turns[excess:]

        has_character = any(turn.role == "assistant" and turn.name for turn in turns)
        character = None if has_character else self._character
        chat = kept_conversation(turns, character, with_reply=with_reply)
        macros = Macros(chat.bot_name, chat.user_name, note)
        metadata = self.header.nested("chat_metadata")
        authors_note = "" if metadata.get("note_interval") == 0 else metadata.text("note_prompt")
        if authors_note.strip():
            note("the author's note is placed after the history, whatever its depth and role.")
        if metadata.get("world_info"):
            note("the chat's lorebook is linked, but not in the log.")
        history = list(chat.chat_history)
        if not chat.is_users(history[0]):  # SillyTavern may save a greeting with its macros.
            history[0] = history[0].model_copy(update={"message": macros.fill(history[0].message)})
        additions = {
            "chat_history": history,
            "prompt": macros.fill(metadata.text("scenario")),
            "post_history_instructions": macros.fill(authors_note),
        }
        return Conversation.parse(dict(chat) | additions)

    @property
    def _character(self) -> str | None:
        """Newer versions write "unused" for the names in the header."""
        name = self.header.text("character_name")
        return None if name in ("", "unused") else name


def group_logs(records: Iterable[tuple[str, Any]]) -> Iterator[tuple[str, Any]]:
    """Replace the records of each log with one `ChatLog`, and pass other records through."""
    log: ChatLog | None = None
    for place, record in records:
        fields = Fields(record if isinstance(record, dict) else {})
        if fields.has("mes", "swipes"):
            log = log or ChatLog(place, Fields({}))
            log.messages.append((place, fields))
        elif _is_header(fields):
            if log:
                yield log.place, log
            log = ChatLog(place, fields)
        else:
            yield place, record
    if log:
        yield log.place, log


def _is_header(record: Fields) -> bool:
    has_names = record.has("user_name") and record.has("character_name")
    is_conversation = record.has("chat_history", *MESSAGES_KEYS)
    return (has_names or record.has("chat_metadata")) and not is_conversation


def _turn(message: Fields) -> Turn:
    if message.flag("is_system"):  # Despite its name, this flag hides a message from the model.
        raise InvalidInput("the message is hidden, so SillyTavern does not send it either.")
    text = _chosen_swipe(message)
    if message.nested("extra").get("type") == "narrator":
        return Turn("system", text)
    role: Role = "user" if message.flag("is_user") else "assistant"
    return Turn(role, text, message.speaker("name"))


def _chosen_swipe(message: Fields) -> str:
    """`mes` is the chosen swipe, with the user's edits. Other exporters may leave it empty."""
    swipes = message.get("swipes")
    if message.text("mes") or not isinstance(swipes, list):
        return message.text("mes")
    chosen = message.number("swipe_id") or 0
    return as_text(swipes[chosen : chosen + 1]) or ""
