"""The characters that the arena and the playground offer. They are model-written."""

import tomllib
from importlib.resources import files

from domain.chat.conversation import Conversation
from domain.errors import InvalidInput, NotFound
from domain.values import Input, Name, Text


class Character(Input):
    name: Name
    tagline: Text = ""
    persona: Text = ""
    scene: Text = ""
    greeting: Text = ""

    @property
    def opening(self) -> Conversation:
        if self.name.lower() in ("", "user", "you"):
            raise InvalidInput("Give the character a name, other than User or You.")
        chat = Conversation(bot_name=self.name, memory=self.persona, prompt=self.scene)
        return chat.followed_by(self.name, self.greeting) if self.greeting else chat


def named(slug: str) -> Character:
    if slug not in CHARACTERS:
        raise NotFound(f"There is no character {slug!r}.")
    return CHARACTERS[slug]


_FILE = files("paddock.console") / "characters.toml"
CHARACTERS = {k: Character(**v) for k, v in tomllib.loads(_FILE.read_text("utf-8")).items()}
