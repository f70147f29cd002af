"""A character's lorebook: facts that enter the prompt when the chat mentions their keywords."""

from collections.abc import Sequence

from domain.values import Input, Name, Text


class LoreEntry(Input):
    keys: tuple[Name, ...] = ()
    content: Text


class Lorebook(Input):
    entries: tuple[LoreEntry, ...] = ()

    def lore(self, messages: Sequence[str]) -> str:
        """The text of the entries that these messages, oldest first, activate."""
        text = "\n".join(messages).lower()
        active = (each for each in self.entries if any(key.lower() in text for key in each.keys))
        return "\n".join(each.content for each in active)
