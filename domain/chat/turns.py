"""Turns OpenAI-style messages into a conversation, keeping each one's speaker and place."""

import re
from collections.abc import Sequence
from itertools import takewhile
from typing import NamedTuple

from domain.chat.conversation import Conversation, Role

# SillyTavern, following OpenAI's cookbook, sends sample dialogue as system messages so named.
_EXAMPLES = {"example_user": "user", "example_assistant": "assistant"}
_GROUP_NUDGE = re.compile(r"Write the next reply only as (.{1,200}?)\.?\]")  # SillyTavern's


class Turn(NamedTuple):
    role: Role
    content: str
    name: str | None = None


def from_turns(
    turns: Sequence[Turn], bot_name: str | None = None, user_name: str | None = None
) -> Conversation:
    """Leading system messages become the persona, and from the first example on, the scene.

    Unless they are given, the character and the user are the last named speaker of each role, or
    the character is the one whom a group chat's instruction calls on.
    """
    last = {turn.role: turn.name for turn in turns if turn.name}
    bot = bot_name or _called_on(turns) or last.get("assistant", "Bot")
    user = user_name or last.get("user", "You")
    names = {"assistant": bot, "user": user}

    def system_text(turn: Turn) -> str:
        speaker = names.get(_EXAMPLES.get(turn.name or "", ""))
        if speaker is None or turn.content.startswith(f"{speaker}:"):
            return turn.content
        return f"{speaker}: {turn.content}"

    def message(turn: Turn) -> dict[str, str]:
        if turn.role == "system":
            return {"sender": "system", "message": system_text(turn), "role": "system"}
        name = turn.name or names[turn.role]
        if name != names[turn.role] or (turn.role == "assistant" and name in ("user", user)):
            return {"sender": name, "message": turn.content, "role": turn.role}
        return {"sender": "user" if turn.role == "user" else name, "message": turn.content}

    leading = list(takewhile(lambda turn: turn.role == "system", turns))
    persona = list(takewhile(lambda turn: turn.name not in _EXAMPLES, leading))
    history = [turn for turn in turns[len(leading) :] if turn.role != "system" or turn.content]
    return Conversation.parse(
        {
            "memory": "\n".join(turn.content for turn in persona if turn.content),
            "prompt": "\n".join(system_text(turn) for turn in leading[len(persona) :]),
            "chat_history": [message(turn) for turn in history],
            "bot_name": bot,
            "user_name": user,
        }
    )


def _called_on(turns: Sequence[Turn]) -> str | None:
    names = {turn.name for turn in turns if turn.role == "assistant" and turn.name}
    for turn in takewhile(lambda turn: turn.role == "system", reversed(turns)):
        if names and (nudge := _GROUP_NUDGE.search(turn.content)):
            as_sent = re.sub(r"\W", "_", nudge[1], flags=re.ASCII)  # as OpenAI's `name` requires
            return as_sent if as_sent in names else nudge[1]
    return None
