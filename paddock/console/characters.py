"""The characters that the arena and the playground offer. They are model-written."""

import tomllib
from collections.abc import Mapping
from importlib.resources import files
from typing import Self

from domain.chat.conversation import Conversation
from domain.errors import InvalidInput, NotFound
from domain.values import Input, Name, Text


class Character(Input):
    name: Name
    tagline: Text = ""
    persona: Text = ""
    scene: Text = ""
    greeting: Text = ""

    @classmethod
    def from_form(cls, form: Mapping[str, str]) -> Self:
        return cls.parse({name: text.strip() for name, text in form.items()})

    @property
    def opening(self) -> Conversation:
        if self.name.lower() in ("", "user", "you"):
            raise InvalidInput("Give the character a name other than User or You.")
        chat = Conversation(bot_name=self.name, memory=self.persona, prompt=self.scene)
        return chat.followed_by(self.name, self.greeting) if self.greeting else chat


def character_by_slug(slug: str) -> Character:
    if slug not in CHARACTERS:
        raise NotFound(f"There is no character {slug!r}.")
    return CHARACTERS[slug]


_TABLES = tomllib.loads((files("paddock.console") / "characters.toml").read_text("utf-8"))
CHARACTERS = {slug: Character(**fields) for slug, fields in _TABLES.items()}
