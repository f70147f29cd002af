"""Changes to a list of messages, for chat templates that would refuse or lose some of them."""

from collections.abc import Callable, Iterator
from itertools import combinations, groupby
from typing import NamedTuple

from domain.chat.conversation import Role

OPENER = "[Start the chat.]"
GO_ON = "[Continue.]"


class ChatMessage(NamedTuple):
    role: Role
    content: str
    in_parts: bool = False

    def as_json(self) -> dict[str, object]:
        content = [{"type": "text", "text": self.content}] if self.in_parts else self.content
        return {"role": self.role, "content": content}


Messages = list[ChatMessage]
Adaptation = Callable[[Messages], Messages]


def drop_empty(messages: Messages) -> Messages:
    return [message for message in messages if message.content.strip()]


def late_system_as_user(messages: Messages) -> Messages:
    """It joins the user messages next to it, because few models have seen two turns in a row."""
    start = _after_persona(messages)
    result = messages[:start]
    for _, neighbours in groupby(messages[start:], key=lambda each: each.role == "assistant"):
        run = list(neighbours)
        if any(each.role == "system" for each in run):
            run = join_same_role([each._replace(role="user") for each in run])
        result += run
    return result


def persona_as_user(messages: Messages) -> Messages:
    if not messages or messages[0].role != "system":
        return messages
    return join_same_role([messages[0]._replace(role="user"), *messages[1:2]]) + messages[2:]


def join_same_role(messages: Messages) -> Messages:
    return [
        ChatMessage(role, "\n\n".join(each.content for each in run if each.content))
        for role, run in groupby(messages, key=lambda message: message.role)
    ]


def user_first(messages: Messages) -> Messages:
    start = _after_persona(messages)
    if start < len(messages) and messages[start].role == "user":
        return messages
    return [*messages[:start], ChatMessage("user", OPENER), *messages[start:]]


def user_last(messages: Messages) -> Messages:
    if messages and messages[-1].role == "assistant":
        return [*messages, ChatMessage("user", GO_ON)]
    return messages


def content_in_parts(messages: Messages) -> Messages:
    """The templates of some multimodal models read only lists of parts."""
    return [message._replace(in_parts=True) for message in messages]


def _after_persona(messages: Messages) -> int:
    return 1 if messages and messages[0].role == "system" else 0


# In the order in which they are applied. Of two that would do, the later is preferred.
_ALL = (
    drop_empty,
    late_system_as_user,
    persona_as_user,
    join_same_role,
    user_first,
    user_last,
    content_in_parts,
)


def fewest_first() -> Iterator[tuple[Adaptation, ...]]:
    for size in range(len(_ALL) + 1):
        yield from reversed(list(combinations(_ALL, size)))


def adapted(messages: Messages, adaptations: tuple[Adaptation, ...]) -> Messages:
    for adapt in adaptations:
        messages = adapt(messages)
    return messages
