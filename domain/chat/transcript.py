"""Recovers a conversation from a prompt, for a ranker that reads messages."""

import re

from domain.chat.conversation import Conversation, Message

MAX_CHARACTERS = 8000  # from the end
_HISTORY_START = "<START>\n"
_SPEAKER = re.compile(r"^(\w[^\n:]{0,39}):(?: |\Z)", re.MULTILINE)


def read_transcript(prompt: str) -> Conversation:
    """Undo the default formatter. A prompt in any other format is one message from the user."""
    background, _, history = prompt[-MAX_CHARACTERS:].rpartition(_HISTORY_START)
    opening, *parts = _SPEAKER.split(history)
    turns = list(zip(parts[::2], parts[1::2], strict=True))
    if not turns or turns[-1][1].strip():  # It does not end with the name of who replies.
        return Conversation(memory=background).followed_by("user", history)
    bot_name = turns.pop()[0]
    messages = [
        Message(sender=name, message=text.strip(), role="assistant" if name == bot_name else "user")
        for name, text in turns
    ]
    return Conversation(
        memory=background + opening, chat_history=tuple(messages), bot_name=bot_name
    )
