"""The characters of the arena and the playground. The built-in ones are model-written."""

import tomllib
from collections.abc import Mapping
from importlib.resources import files
from itertools import islice
from typing import NamedTuple, Self

from pydantic import ValidationError

from domain.chat.conversation import Conversation
from domain.errors import InvalidInput, NotFound
from domain.formats.conversation_file import file_entries
from domain.formats.file_warnings import FileWarnings
from domain.formats.parquet import PARQUET_SIGNATURE
from domain.values import Input, Name, Text
from paddock.console.visitor import Visitor

_USER_NAMES = ("user", "you")


class InvalidField(InvalidInput):
    def __init__(self, field: str, cause: str) -> None:
        super().__init__(cause)
        self.field = field


class Character(Input):
    name: Name
    tagline: Text = ""
    persona: Text = ""
    scene: Text = ""
    greeting: Text = ""

    @classmethod
    def from_form(cls, form: Mapping[str, str]) -> Self:
        try:
            character = cls.model_validate({name: text.strip() for name, text in form.items()})
        except ValidationError as error:
            problem = error.errors()[0]
            reason = problem["msg"].removeprefix("Value error, ").removeprefix("String ")
            raise InvalidField(str(problem["loc"][0]), f"This {reason}.") from None
        if not character.name:
            raise InvalidField("name", "Give the character a name.")
        if character.name.lower() in _USER_NAMES:
            cause = f"“{character.name}” stands for you in a chat. Choose another name."
            raise InvalidField("name", cause)
        return character

    @property
    def opening(self) -> Conversation:
        chat = Conversation(bot_name=self.name, memory=self.persona, prompt=self.scene)
        return chat.followed_by(self.name, self.greeting) if self.greeting else chat


class UploadedChat(NamedTuple):
    chat: Conversation
    draft: str  # the user's last message in a log, to be sent again
    warnings: list[str]


def uploaded_chat(visitor: Visitor) -> UploadedChat:
    """Start from the first conversation in the posted file: a card's greeting, or a chat log."""
    if visitor.upload is None or not visitor.upload.content:
        raise InvalidInput("Choose a character card first.")
    content, name = visitor.upload
    if content.startswith(PARQUET_SIGNATURE):  # It may unpack to far more than a visitor may send.
        raise InvalidInput(f"{name} is a data set.", "Choose a character card or a chat log.")
    warnings = FileWarnings(name)
    found = list(islice(file_entries(content, name, warnings), 2))
    if not found:
        raise warnings.refusal("character card")
    chat, _, is_opening = found[0]
    if len(found) > 1:
        warnings.note("", f"the first of its {'greetings' if is_opening else 'chats'} is used.")
    _check_name(chat, name)
    _check_size(chat, name, visitor.context.settings.max_body_mb)
    draft = ""
    history = chat.chat_history
    # The input for a message has one line.
    if history and history[-1].sender == "user" and "\n" not in history[-1].message:
        draft = history[-1].message
        history = history[:-1]
    chat = chat.model_copy(update={"chat_history": history, "continue_final_message": False})
    return UploadedChat(chat, draft, warnings.lines())


def _check_name(chat: Conversation, name: str) -> None:
    if not chat.bot_name or chat.bot_name.lower() in _USER_NAMES:
        raise InvalidInput(
            f"The character in {name} needs a name other than User or You.",
            "Rename it, and choose the file again.",
        )


def _check_size(chat: Conversation, name: str, max_megabytes: float) -> None:
    """A file may be larger than a request, for its image. Its text is stored, so it may not."""
    megabytes = len(chat.model_dump_json().encode()) / 1e6
    if megabytes > max_megabytes:
        raise InvalidInput(
            f"{name} makes a chat of {megabytes:.2f} MB, and the limit is {max_megabytes:g} MB.",
            "Shorten its lorebook or its history, or ask an admin to raise max_body_mb.",
        )


def character_by_slug(slug: str) -> Character:
    if slug not in CHARACTERS:
        raise NotFound(f"There is no character {slug!r}.", "Choose another.")
    return CHARACTERS[slug]


_TABLES = tomllib.loads((files("paddock.console") / "characters.toml").read_text("utf-8"))
CHARACTERS = {slug: Character(**fields) for slug, fields in _TABLES.items()}
