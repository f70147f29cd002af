"""Reads character cards (V1 to V3, and Pygmalion's) and Chaiverse's bot configs."""

from collections.abc import Callable
from typing import Any

from domain.chat.conversation import Conversation
from domain.chat.turns import Turn, from_turns
from domain.errors import InvalidInput
from domain.formats.card_lorebook import read_lorebook
from domain.formats.fields import Fields, as_text
from domain.formats.macros import Macros

USER_NAME = "User"
MAX_GREETINGS = 100

_ONLY_IN_CARDS = ("first_mes", "personality", "mes_example", "char_persona", "char_greeting")
_ALSO_IN_CARDS = ("scenario", "greeting", "first_message")
_UNUSED = (
    *("group_only_greetings", "persona", "sample_chat", "definition"),
    *("tavern_personality", "embedded_lorebook", "user_bio"),
)
_SCRIPTS = ("regex_scripts", "tavern_helper", "TavernHelper_scripts")
_RISU_SCRIPTS = ("customScripts", "triggerscript")


def is_card(record: Fields) -> bool:
    card = record | record.nested("data")
    if str(record.get("spec")).startswith("chara_card"):
        return True
    if card.has(*_ONLY_IN_CARDS) or _is_bot_config(card):
        return True
    # Without a card's own keys. A name and a description alone could describe anything.
    described = card.has("description") and card.mentions(*_ONLY_IN_CARDS, *_ALSO_IN_CARDS)
    return card.has("name") and (described or card.has("context")) and not card.has("prompt")


def read_card(record: Fields, note: Callable[[str], None]) -> list[Conversation]:
    """Return a conversation for each greeting, in which the user has not spoken yet."""
    card = record | record.nested("data")
    if _is_bot_config(card):
        return [_read_bot_config(card)]
    name = card.text("name", "char_name").strip()
    if not name:
        raise InvalidInput("the character card has no name.")
    nickname = card.text("nickname").strip()
    names = Conversation.parse({"bot_name": name, "user_name": USER_NAME})
    macros = Macros(nickname[:200] or names.bot_name, USER_NAME, note)

    def joined(*texts: str) -> str:
        return "\n".join(filter(None, map(macros.fill, texts)))

    extensions = card.nested("extensions")
    character_note = extensions.nested("depth_prompt").text("prompt")
    if character_note.strip():
        note("depth_prompt is placed after the history, whatever its depth and role.")
    _note_unsupported(card, note)
    description = card.text("description", "char_persona", "context")
    examples = card.text("mes_example", "example_dialogue", "example_dialogues", "example_dialogs")
    if examples.strip().upper() == "<START>":  # a separator, left by an editor
        examples = ""
    character: dict[str, Any] = {
        "memory": joined(card.text("system_prompt"), description, card.text("personality")),
        "prompt": joined(card.text("scenario", "world_scenario"), examples),
        "post_history_instructions": joined(character_note, card.text("post_history_instructions")),
    }
    try:
        character["lorebook"] = read_lorebook(card.nested("character_book"), macros)
    except InvalidInput as error:
        note(f"the lorebook is skipped: {error}")
    return [_opening(name, USER_NAME, text, character) for text in _greetings(card, macros) or [""]]


def _is_bot_config(card: Fields) -> bool:
    return card.has("bot_label") or (card.has("memory") and card.has("first_message"))


def _read_bot_config(config: Fields) -> Conversation:
    """The conversation that Chaiverse's client sends for this config."""
    name = config.speaker("bot_label", "bot_name", "name")
    if name is None:
        raise InvalidInput("the bot config has no bot_label.")
    character = {"memory": config.text("memory"), "prompt": config.text("prompt")}
    return _opening(name, "You", config.text("first_message"), character)


def _opening(name: str, user: str, greeting: str, character: dict[str, Any]) -> Conversation:
    turns = [Turn("assistant", greeting)] if greeting else []
    return Conversation.parse(dict(from_turns(turns, name, user)) | character)


def _greetings(card: Fields, macros: Macros) -> list[str]:
    alternates = card.get("alternate_greetings") or []
    if not isinstance(alternates, list):
        alternates = [alternates]
    texts = [card.text("first_mes", "char_greeting", "greeting", "first_message")]
    texts += [as_text(each or "") or "" for each in alternates]
    if any(as_text(each or "") is None for each in alternates):
        macros.note("an alternate greeting is skipped: it is not text.")
    greetings = list(filter(None, map(macros.fill, texts)))
    if len(greetings) > MAX_GREETINGS:
        macros.note(f"only the first {MAX_GREETINGS} of {len(greetings):,} greetings are used.")
    return greetings[:MAX_GREETINGS]


def _note_unsupported(card: Fields, note: Callable[[str], None]) -> None:
    extensions = card.nested("extensions")
    scripts = [key for key in _SCRIPTS if extensions.get(key)]
    scripts += [key for key in _RISU_SCRIPTS if extensions.nested("risuai").get(key)]
    for key in scripts:
        note(f"the scripts in {key} are not run.")
    if extensions.get("world") and not card.get("character_book"):
        note(f"the lorebook {extensions.get('world')!r:.80} is linked, but not in the card.")
    if card.get("character_book") and not card.nested("character_book").has("entries"):
        note("character_book is not used: it is not an object with entries.")
    for key in filter(card.get, _UNUSED):
        note(f"the field {key} is not used.")
