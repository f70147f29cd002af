"""Builds the request for a comparison or a judge run."""

import warnings
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from pydantic_core import to_jsonable_python

from domain.chat.conversation import Conversation
from domain.errors import InvalidInput
from domain.evaluation.judging import LOGGED
from domain.formats.conversation_file import read_conversations

# A file, or its records. None stands for the built-in conversations.
Conversations = Path | str | Iterable[Conversation | Mapping[str, Any]] | None


def judging_body(
    contestants: Sequence[str], conversations: Conversations, options: Mapping[str, Any]
) -> dict[str, Any]:
    body = {"submissions": contestants, **options}
    if isinstance(conversations, Path | str):
        path = Path(conversations)
        file = read_conversations(path.read_bytes(), str(path), with_reply=LOGGED in contestants)
        warn(file.warnings)
        body["conversations"] = file.conversations[: options.get("limit")]
    elif conversations is not None:
        body["conversations"] = list(conversations)
        if not body["conversations"]:  # The platform would use the built-in ones.
            raise InvalidInput("conversations: the list is empty.", "Leave it out, or fill it.")
    return dict(to_jsonable_python(body))


def warn(messages: Iterable[str]) -> None:
    for message in messages:
        warnings.warn(message, stacklevel=2)
