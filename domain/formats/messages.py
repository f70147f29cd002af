"""Reads lists of messages, as OpenAI, ShareGPT and chat data sets write them."""

import re
from collections.abc import Sequence
from typing import Any

from domain.chat.conversation import Conversation, Role
from domain.chat.turns import Turn, from_turns
from domain.errors import InvalidInput
from domain.formats.fields import Fields, as_text
from domain.formats.spec_file import read_literal

MESSAGES_KEYS = ("messages", "conversations", "conversation")
SYSTEM_KEYS = ("system", "system_prompt", "system_message", "memory")
ROLES: dict[str, Role] = {
    **dict.fromkeys(("user", "human", "human-chat", "prompter"), "user"),
    **dict.fromkeys(("assistant", "gpt", "gpt-chat", "chatgpt", "bot", "ai"), "assistant"),
    **dict.fromkeys(("model", "bard", "bing"), "assistant"),
    **dict.fromkeys(("system", "developer"), "system"),
}
_ROLE_KEYS = ("role", "from", "speaker")
_CONTENT_KEYS = ("content", "value", "text", "message")
_LIST_OF_OBJECTS = re.compile(r"\s*\[\s*\{")
_QUOTED_KEY = re.compile(r"""["'](\w++)["']\s*+:""")
_STRING_OR_GAP = re.compile(r"""("(?:[^"\\]|\\.)*+"?|'(?:[^'\\]|\\.)*+'?)|\}\s+(?=\{)""")


def is_message(value: Any) -> bool:
    if not isinstance(value, dict):
        return False
    fields = Fields(value)
    return fields.has(*_ROLE_KEYS, "is_human") and fields.has(*_CONTENT_KEYS)


def holds_messages(value: Any) -> bool:
    """Whether a value is structured, even if a CSV cell stores it as text."""
    if isinstance(value, str) and _LIST_OF_OBJECTS.match(value):
        return is_message(dict.fromkeys(_QUOTED_KEY.findall(value), ""))
    return isinstance(value, list | dict)


def read_turns(value: Any, key: str) -> list[Turn]:
    messages = _as_list(value, key)
    if not isinstance(messages, list) or not all(isinstance(each, dict) for each in messages):
        raise InvalidInput(f"{key} should be a list of objects.")
    return [_turn(Fields(each), f"message {n}") for n, each in enumerate(messages, start=1)]


def system_turns(record: Fields, turns: Sequence[Turn] = ()) -> list[Turn]:
    """The system prompt that a record keeps beside its messages, unless `turns` repeat it."""
    known = {turn.content.strip() for turn in turns if turn.role == "system"}
    texts = dict.fromkeys(filter(None, map(record.text, SYSTEM_KEYS)))
    return [Turn("system", text) for text in texts if text.strip() not in known]


def kept_count(roles: Sequence[Role], with_reply: bool = False) -> int:
    """Count the messages up to the user's last one, and the system messages just after it.

    `with_reply` counts up to the character's last message instead.
    """
    if with_reply:
        if "assistant" not in roles:
            raise InvalidInput("there is no assistant message.")
        return len(roles) - roles[::-1].index("assistant")
    if "user" not in roles:
        raise InvalidInput("there is no user message to reply to.")
    count = len(roles) - roles[::-1].index("user")
    while count < len(roles) and roles[count] == "system":
        count += 1
    return count


def kept_conversation(
    turns: Sequence[Turn],
    bot_name: str | None = None,
    user_name: str | None = None,
    with_reply: bool = False,
) -> Conversation:
    """Keep the messages that `kept_count` counts. Whoever gave a dropped reply speaks next."""
    count = kept_count([turn.role for turn in turns], with_reply)
    replier = next((turn.name for turn in turns[count:] if turn.role == "assistant"), None)
    return from_turns(turns[:count], bot_name or replier, user_name)


def _as_list(value: Any, key: str) -> Any:
    if isinstance(value, str) and holds_messages(value):
        try:  # NumPy writes no commas between the items of an array.
            return read_literal(_STRING_OR_GAP.sub(lambda match: match[1] or "},", value))
        except ValueError as error:
            raise InvalidInput(f"{key} is a broken list of messages ({error}).") from None
    if isinstance(value, dict) and is_message(value):
        columns = list(value.values())  # `datasets` can store a list of objects as their columns.
        if all(isinstance(each, list) and len(each) == len(columns[0]) for each in columns):
            return [dict(zip(value, row, strict=True)) for row in zip(*columns, strict=True)]
        return [value]
    return value


def _turn(message: Fields, what: str) -> Turn:
    speaker = message.get(*_ROLE_KEYS)
    if speaker is None and message.has("is_human"):
        speaker = "user" if message.flag("is_human") else "assistant"
    role = ROLES.get(str(speaker).strip().lower())
    if role is None:
        problem = "has no role" if speaker is None else f"is from {speaker!r:.80}"
        raise InvalidInput(f"{what} {problem}.", "Use the role system, user or assistant.")
    if message.get("tool_calls") or message.get("function_call"):
        raise InvalidInput(f"{what} is a tool call, and only text is supported.")
    content = as_text(message.get(*_CONTENT_KEYS))
    if content is None:
        raise InvalidInput(f"{what} is not text.")
    return Turn(role, content, message.speaker("name"))
