"""A conversation as OpenAI messages, and the reply in the text that a server sends back."""

from domain.chat.adaptations import (
    Messages,
    adapted,
    drop_empty,
    join_same_role,
    late_system_as_user,
    persona_as_user,
    user_first,
    user_last,
)
from domain.chat.conversation import Conversation
from domain.chat.draft import Draft
from domain.chat.markers import THINKING_FORMATS
from domain.chat.repo_template import ChatMessages

_ALTERNATING = (late_system_as_user, join_same_role, user_first, user_last)
_THOUGHTS = [(each.opening.strip(), each.closing.strip()) for each in THINKING_FORMATS]


def message_lists(conversation: Conversation) -> list[Messages]:
    """The messages to send, then the fallbacks for a server whose chat template refuses them."""
    whole = drop_empty(ChatMessages(conversation).of(Draft.of(conversation)))
    # llama.cpp would continue a final assistant message instead of replying to it.
    plain = user_last(whole) or user_first(whole)
    alternating = adapted(whole, _ALTERNATING)
    without_system = adapted(whole, (late_system_as_user, persona_as_user, *_ALTERNATING))
    lists = [plain]
    for fallback in (alternating, without_system):
        if fallback not in lists:
            lists.append(fallback)
    return lists


def without_thought(text: str, thinking: bool) -> str:
    """The text after a leading thought, which is empty until the thought has ended.

    With `thinking`, the server's template may have opened the thought in the prompt.
    """
    text = text.lstrip()
    for opening, closing in _THOUGHTS:
        if text.startswith(opening) or (thinking and closing in text):
            return text.partition(closing)[2].lstrip()
    return text


def may_open_thought(text: str) -> bool:
    """Whether the start of a stream could still turn out to be a thought's opening."""
    return any(opening.startswith(text.lstrip()) for opening, _ in _THOUGHTS)
