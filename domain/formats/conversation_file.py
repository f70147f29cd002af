"""Reads conversations in Paddock's, OpenAI's and ShareGPT's formats, and character cards."""

import re
from typing import Any, NamedTuple

from domain.chat.conversation import Conversation
from domain.errors import InvalidInput
from domain.formats.text import decode, json_records

_ROLES = {
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bot", "model", "bard", "bing"), "bot"),
    **dict.fromkeys(("system", "developer"), "system"),
}
_METADATA_KEYS = ("id", "kind", "provoking")
# A card ends with the character's greeting, so we add a user message to reply to.
_OPENERS = (
    "Hello! Tell me about yourself.",
    "What is going on here?",
    "What should we do next?",
    "I have had a hard day.",
    "Can I trust you?",
)


class ConversationFile(NamedTuple):
    conversations: list[Conversation]
    warnings: list[str]


def read_conversations(content: bytes, name: str) -> ConversationFile:
    """Return the distinct conversations, each cut after the user's last message."""
    return ConversationFile(list(read_with_records(content, name)), [])


def read_with_records(content: bytes, name: str) -> dict[Conversation, dict[str, Any]]:
    """Like `read_conversations`, but map each conversation to the record that it came from."""
    if content.startswith(b"\x89PNG"):
        raise InvalidInput(f"{name} is an image.", "Export the character card as JSON.")
    found: dict[Conversation, dict[str, Any]] = {}
    records = json_records(decode(content, name), name)
    for number, (line, record) in enumerate(records, start=1):
        try:
            for fields in _fields(record):
                conversation = _up_to_last_user_message(Conversation.parse(fields))
                found.setdefault(conversation, record)
        except InvalidInput as error:
            # The line alone is ambiguous when several records share it.
            place = f"line {line}" if line >= number else f"line {line}, record {number}"
            raise InvalidInput(f"{name}, {place}: {error.cause}", error.remedy) from None
    if not found:
        raise InvalidInput(f"{name} contains no conversations.")
    return found


def _fields(record: Any) -> list[dict[str, Any]]:
    """Convert a record to `Conversation` fields. A character card yields several."""
    if isinstance(record, dict):
        if "chat_history" in record:
            return [{key: value for key, value in record.items() if key not in _METADATA_KEYS}]
        for key in ("messages", "conversations", "conversation"):
            if key in record:
                return [_from_turns(key, record)]
        card = record["data"] if isinstance(record.get("data"), dict) else record
        if card.keys() & {"first_mes", "personality"}:
            return _from_card(card)
    raise InvalidInput(
        "not a conversation.",
        'Write an object with "chat_history", "messages" or "conversations", or a character card.',
    )


def _from_turns(key: str, record: dict[str, Any]) -> dict[str, Any]:
    turns = record[key]
    bot = record.get("bot_name") or "Bot"
    if not isinstance(turns, list) or not all(isinstance(turn, dict) for turn in turns):
        raise InvalidInput(f"{key} should be a list of objects.")
    memory = [_text(record.get(name) or "", name) for name in ("system", "system_prompt", "memory")]
    history = []
    for number, turn in enumerate(turns, start=1):
        speaker = turn.get("role", turn.get("from"))
        role = _ROLES.get(str(speaker).lower())
        if role is None:
            raise InvalidInput(
                f"message {number} is from {speaker!r}.", "Use the role system, user or assistant."
            )
        text = _text(turn.get("content", turn.get("value")), f"message {number}")
        if role == "system":
            memory.append(text)
        else:
            history.append({"sender": "user" if role == "user" else bot, "message": text})
    return {"memory": "\n".join(filter(None, memory)), "bot_name": bot, "chat_history": history}


def _from_card(card: dict[str, Any]) -> list[dict[str, Any]]:
    if not (name := _text(card.get("name") or "", "name").strip()):
        raise InvalidInput("the character card has no name.")

    def filled(value: Any, what: str) -> str:
        text = _text(value or "", what)
        text = re.sub(r"(?i)\{\{char\}\}|<bot>", lambda _: name, text)
        text = text.replace("{{original}}", "")
        return re.sub(r"(?i)\{\{user\}\}|<user>", "User", text).strip()

    def joined(*keys: str) -> str:
        return "\n".join(filter(None, (filled(card.get(key), key) for key in keys)))

    alternates = card.get("alternate_greetings") or []
    if not isinstance(alternates, list):
        raise InvalidInput("alternate_greetings should be a list.")
    greetings = [filled(text, "a greeting") for text in (card.get("first_mes"), *alternates)]
    character = {
        "bot_name": name,
        "user_name": "User",
        "memory": joined("system_prompt", "description", "personality"),
        "prompt": joined("scenario", "mes_example"),
    }
    openings = [[{"sender": name, "message": text}] for text in greetings if text] or [[]]
    return [
        {**character, "chat_history": [*opening, {"sender": "user", "message": opener}]}
        for opening in openings
        for opener in _OPENERS
    ]


def _text(content: Any, what: str) -> str:
    if isinstance(content, str):
        return content
    if isinstance(content, list) and all(isinstance(part, dict) for part in content):
        texts = [part.get("text") for part in content]
        if all(isinstance(text, str) for text in texts):
            return "\n".join(texts)
    raise InvalidInput(f"{what} is not text.")


def _up_to_last_user_message(conversation: Conversation) -> Conversation:
    history = list(conversation.chat_history)
    while history and not conversation.is_users(history[-1]):
        sender = history.pop().sender
        looks_like_user = _ROLES.get(sender.lower()) == "user"
        if looks_like_user and sender != conversation.bot_name:
            raise InvalidInput(
                f"{sender!r} is not the user.", 'Set the sender to "user", or set user_name.'
            )
    if not history:
        raise InvalidInput("there is no user message to reply to.")
    return conversation.model_copy(update={"chat_history": tuple(history)})
