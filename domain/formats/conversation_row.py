"""Reads one conversation: in Paddock's format, as a list of messages, or as a data set's row."""

from collections.abc import Callable, Collection
from typing import Any

from domain.chat.conversation import Conversation
from domain.chat.turns import Turn, from_turns
from domain.errors import InvalidInput
from domain.formats.fields import Fields
from domain.formats.macros import Macros
from domain.formats.messages import (
    MESSAGES_KEYS,
    ROLES,
    holds_messages,
    kept_conversation,
    kept_count,
    read_turns,
    system_turns,
)
from domain.formats.pair_row import QUESTION_KEYS, prompt_turns, read_pair_row

_METADATA_KEYS = ("id", "kind", "provoking")
_PASSED_ON = ("lorebook", "post_history_instructions")
_ANSWER_KEYS = ("output", "response", "completion", "answer", "reply", "chosen")
_WRAPPERS = ("body", "chat")  # a request in OpenAI's batch format; Open WebUI's export


def is_conversation_header(columns: Collection[str]) -> bool:
    keys = (*MESSAGES_KEYS, *QUESTION_KEYS, "prompt", "chosen")
    return any(key in columns for key in keys) or ("input" in columns and "output" in columns)


def read_conversation(
    record: dict[str, Any], note: Callable[[str], None], with_reply: bool = False
) -> Conversation | None:
    """Return the conversation without its final replies, or None for any other kind of record.

    `with_reply` ends it with the character's last message instead.
    """
    row = Fields(record)
    if row.has("chat_history"):
        return _read_own_format(record, with_reply)
    if row.nested(*_WRAPPERS).has("messages"):
        row = row.nested(*_WRAPPERS)
    turns = _turns(row)
    if turns is None:
        return None
    if with_reply:
        turns += _answer(row, turns)
    if row.get("tools"):
        note("tools are not supported, so their definitions are left out.")
    if row.get("images", "image"):
        note("the row's image is left out.")
    names = (row.speaker("bot_name"), row.speaker("user_name"))
    scene = _scene(row, turns, note)
    if row.has("bot_description"):  # PIPPA keeps a character's macros in its rows.
        macros = Macros(names[0] or "Bot", names[1] or "You", note)
        turns = [Turn("system", row.text("bot_description")), *turns]
        turns = [turn._replace(content=macros.fill(turn.content)) for turn in turns]
        scene = macros.fill(scene)
    continues = row.flag("continue_final_message")
    chat = from_turns(turns, *names) if continues else kept_conversation(turns, *names, with_reply)
    additions = {key: row.get(key) for key in _PASSED_ON if row.get(key)}
    additions["prompt"] = "\n".join(filter(None, (scene, chat.prompt)))
    additions["continue_final_message"] = continues
    return Conversation.parse(dict(chat) | additions)


def _turns(row: Fields) -> list[Turn] | None:
    key = row.key(*MESSAGES_KEYS)
    # Beside these, `prompt` is the scene of a chat request that lacks its history.
    has_prompt = row.has("prompt") and not row.has("memory", "bot_name")
    if key and row.get(key):
        turns = read_turns(row.get(key), key)
    elif holds_messages(row.get("chosen")):
        pair = read_pair_row(row)
        return pair.prompt if isinstance(pair.prompt, list) else None
    elif key or has_prompt or row.has(*QUESTION_KEYS) or (row.has("input") and row.has("output")):
        turns = prompt_turns(row)
    else:
        return None
    return system_turns(row, turns) + turns


def _answer(row: Fields, turns: list[Turn]) -> list[Turn]:
    """The reply that a data set keeps in a column of its own."""
    key = row.key(*_ANSWER_KEYS)
    if key is None or (turns and turns[-1].role == "assistant"):
        return []
    if holds_messages(row.get(key)):
        return read_turns(row.get(key), key)[-1:]
    return [Turn("assistant", row.text(key))]


def _scene(row: Fields, turns: list[Turn], note: Callable[[str], None]) -> str:
    """Many data sets repeat the first message as `prompt`. Any other text there is the scene."""
    if not row.get(*MESSAGES_KEYS) or holds_messages(row.get("prompt")):
        return ""
    scene = row.text("prompt", "bot_definitions")
    if any(scene.strip() in turn.content for turn in turns):
        return ""
    questions = [turn.content for turn in turns if turn.role == "user"]
    if row.has("prompt") and questions and all(question in scene for question in questions):
        note("the prompt is not used, since it repeats the user's messages.")
        return ""
    return scene


def _read_own_format(record: dict[str, Any], with_reply: bool) -> Conversation:
    """Unknown keys are errors here, since they are most likely typos."""
    fields = {key: value for key, value in record.items() if key not in _METADATA_KEYS}
    chat = Conversation.parse({key: value for key, value in fields.items() if value is not None})
    if chat.continue_final_message:
        return chat
    for message in reversed(chat.chat_history):
        if chat.is_users(message):
            break
        looks_like_user = ROLES.get(message.sender.lower()) == "user" and not message.role
        if looks_like_user and message.sender != chat.bot_name:
            raise InvalidInput(
                f"{message.sender!r} is not the user.",
                'Set the sender to "user", or set user_name.',
            )
    count = kept_count([chat.role_of(message) for message in chat.chat_history], with_reply)
    return chat.model_copy(update={"chat_history": chat.chat_history[:count]})
