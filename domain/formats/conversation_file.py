"""Reads conversations in our own shape, OpenAI's, ShareGPT's, and as character cards."""

import re
from typing import Any

from domain.chat.conversation import Conversation
from domain.errors import InvalidInput
from domain.formats.text import decode, json_records

_ROLES = {
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bot", "model", "bard", "bing"), "bot"),
    **dict.fromkeys(("system", "developer"), "system"),
}
# A card ends with the character's greeting, and there must be something to reply to.
_OPENERS = (
    "Hello! Tell me about yourself.",
    "What is going on here?",
    "What should we do next?",
    "I have had a hard day.",
    "Can I trust you?",
)


def read_conversations(content: bytes, name: str) -> list[Conversation]:
    """Each up to the user's last message, and each once."""
    return list(read_with_records(content, name))


def read_with_records(content: bytes, name: str) -> dict[Conversation, dict[str, Any]]:
    """Each with the object that it came from."""
    if content.startswith(b"\x89PNG"):
        raise InvalidInput(f"{name} is a picture.", "Export the character card as JSON.")
    found: dict[Conversation, dict[str, Any]] = {}
    for number, (line, record) in enumerate(json_records(decode(content, name), name), start=1):
        try:
            for fields in _fields(record):
                found.setdefault(_awaiting_reply(Conversation.parse(fields)), record)
        except InvalidInput as error:
            place = f"line {line}" if line >= number else f"line {line}, record {number}"
            raise InvalidInput(f"{name}, {place}: {error.cause}", error.remedy) from None
    if not found:
        raise InvalidInput(f"{name} holds no conversations.")
    return found


def _fields(record: Any) -> list[dict[str, Any]]:
    if isinstance(record, dict):
        if "chat_history" in record:
            return [
                {
                    key: value
                    for key, value in record.items()
                    if key not in ("id", "kind", "provoking")
                }
            ]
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
        if (role := _ROLES.get(str(speaker).lower())) is None:
            raise InvalidInput(
                f"message {number} is from {speaker!r}.", "Only system, user and assistant speak."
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
        text = re.sub(r"(?i)\{\{char\}\}|<bot>", lambda _: name, _text(value or "", what))
        return re.sub(r"(?i)\{\{user\}\}|<user>", "User", text.replace("{{original}}", "")).strip()

    def joined(*keys: str) -> str:
        return "\n".join(filter(None, (filled(card.get(key), key) for key in keys)))

    others = card.get("alternate_greetings") or []
    if not isinstance(others, list):
        raise InvalidInput("alternate_greetings should be a list.")
    greetings = [filled(text, "a greeting") for text in (card.get("first_mes"), *others)]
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
        return "\n".join(_text(part.get("text"), what) for part in content)
    raise InvalidInput(f"{what} is not text.")


def _awaiting_reply(conversation: Conversation) -> Conversation:
    history = list(conversation.chat_history)
    while history and not conversation.is_users(history[-1]):
        if (sender := history.pop().sender) != conversation.bot_name and _ROLES.get(
            sender.lower()
        ) == "user":
            raise InvalidInput(f"{sender!r} is not the user.", "Write user, or set user_name.")
    if not history:
        raise InvalidInput("there is no message of the user's to reply to.")
    return conversation.model_copy(update={"chat_history": tuple(history)})
