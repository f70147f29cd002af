"""A conversation as the parts of a prompt, which truncation shortens and a format renders."""

from dataclasses import dataclass
from typing import NamedTuple, Protocol, Self

from domain.chat.conversation import Conversation, Role
from domain.errors import InvalidInput


class Line(NamedTuple):
    role: Role
    speaker: str
    text: str

    @property
    def with_name(self) -> str:
        prefix = f"{self.speaker}:"
        return self.text if self.text.startswith(prefix) else f"{prefix} {self.text}"


@dataclass(frozen=True)
class Draft:
    """A persona or scene of None was truncated away, with the template text around it."""

    persona: str | None
    scene: str | None
    lines: tuple[Line, ...]

    @classmethod
    def of(cls, chat: Conversation) -> Self:
        lines = [
            Line(chat.role_of(message), speaker, message.message)
            for message, speaker in zip(chat.chat_history, chat.speakers(), strict=True)
        ]
        if chat.continue_final_message and not (lines and lines[-1].role == "assistant"):
            raise InvalidInput(
                "continue_final_message is set, but the last message is not the character's."
            )
        # Lore goes first, because a scene is truncated from its end.
        lore = chat.lorebook.lore([line.text for line in lines]) if chat.lorebook else ""
        scene = "\n".join(filter(None, (lore, chat.prompt)))
        if chat.post_history_instructions:
            place = len(lines) - 1 if chat.continue_final_message else len(lines)
            lines.insert(place, Line("system", "System", chat.post_history_instructions))
        return cls(chat.memory, scene, tuple(lines))


class PromptFormat(Protocol):
    """Renders drafts of one conversation."""

    @property
    def cuts_messages(self) -> bool:
        """Whether the oldest message that is kept may lose its start."""

    def render(self, draft: Draft) -> str: ...

    def persona(self, text: str) -> str:
        """The persona alone, as it appears in the prompt."""
