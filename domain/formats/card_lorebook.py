"""Reads a character card's lorebook, with the settings that SillyTavern adds to it."""

import re
from typing import Any

from domain.chat.lorebook import Logic, Lorebook, LoreEntry, is_regex
from domain.errors import InvalidInput
from domain.formats.fields import Fields, as_text
from domain.formats.macros import Macros

DEFAULT_SCAN_DEPTH = 2  # SillyTavern's
CHARACTERS_PER_TOKEN = 4

_LOGIC: dict[int | None, Logic] = {1: "not_all", 2: "none", 3: "all"}  # by `selectiveLogic`
_AFTER_CHARACTER = (None, "", "after_char", 1, "1")
_DECORATOR = re.compile(r"^@@@?(\w+).*\n?", re.MULTILINE)
_REGEX_SYNTAX = re.compile(r"[\\|(\[*+?^$]")
_UNSUPPORTED = (
    "group",
    "sticky",
    "cooldown",
    "delay",
    "delay_until_recursion",
    "vectorized",
    "triggers",
    "match_character_description",
    "match_character_personality",
    "match_persona_description",
    "match_scenario",
)


def read_lorebook(book: Fields, macros: Macros) -> Lorebook | None:
    """Disabled entries are left out, and the rest are sorted by their insertion order."""
    listed = book.get("entries") or []
    if isinstance(listed, dict):  # SillyTavern's own layout, keyed by id
        listed = list(listed.values())
    if not isinstance(listed, list):
        raise InvalidInput("its entries should be a list.")
    ordered = []
    for number, record in enumerate(listed, start=1):
        try:
            settings = _settings(record)
            if entry := _entry(settings, macros):
                ordered.append((settings.number("insertion_order", "order") or 0, entry))
        except InvalidInput as error:
            macros.note(f"lorebook entry {number} is skipped: {error}")
    entries = [entry for _, entry in sorted(ordered, key=lambda pair: pair[0])]
    if not entries:
        return None

    budget = book.number("token_budget")
    if budget and sum(len(each.content) for each in entries) > budget * CHARACTERS_PER_TOKEN:
        macros.note("the lorebook's token_budget is not applied. Only max_input_tokens limits it.")
    return Lorebook.parse(
        {
            "entries": entries,
            "scan_depth": book.number("scan_depth") or DEFAULT_SCAN_DEPTH,
            "recursive": book.flag("recursive_scanning"),
        }
    )


def _settings(record: Any) -> Fields:
    if not isinstance(record, dict):
        raise InvalidInput("it is not an object.")
    return Fields(record) | Fields(record).nested("extensions")


def _entry(entry: Fields, macros: Macros) -> LoreEntry | None:
    if not entry.flag("enabled", default=True) or entry.flag("disable"):
        return None
    decorators = set(_DECORATOR.findall(entry.text("content")))
    content = macros.fill(_DECORATOR.sub("", entry.text("content")))
    if not content or ("dont_activate" in decorators and "activate" not in decorators):
        return None
    for setting in _unsupported(entry, decorators - {"activate", "dont_activate"}):
        macros.note(f"the lorebook setting {setting} is not applied.")

    selective = entry.flag("selective")
    secondary = _keys(entry, macros, "secondary_keys", "keysecondary") if selective else []
    return LoreEntry.parse(
        {
            "keys": _keys(entry, macros, "keys", "key", "keywords"),
            "content": content,
            "constant": entry.flag("constant") or "activate" in decorators,
            "secondary_keys": secondary,
            "secondary_logic": _LOGIC.get(entry.number("selective_logic"), "any"),
            "case_sensitive": entry.flag("case_sensitive"),
            "whole_words": entry.flag("match_whole_words", default=True),
            "scan_depth": entry.number("scan_depth"),
            "exclude_recursion": entry.flag("exclude_recursion"),
            "prevent_recursion": entry.flag("prevent_recursion"),
        }
    )


def _unsupported(entry: Fields, decorators: set[str]) -> list[str]:
    settings = [key for key in _UNSUPPORTED if entry.get(key)]
    if entry.get("position") not in _AFTER_CHARACTER:
        settings.append("position")
    is_certain = entry.number("probability") in (None, 100)
    if entry.flag("use_probability", default=True) and not is_certain:
        settings.append("probability")
    return settings + [f"@@{name[:40]}" for name in sorted(decorators)]


def _keys(entry: Fields, macros: Macros, *names: str) -> list[str]:
    listed = entry.get(*names) or []
    if isinstance(listed, str):
        listed = [listed] if is_regex(listed) else listed.split(",")
    if not isinstance(listed, list):
        raise InvalidInput(f"{entry.key(*names)} should be a list.")
    # SillyTavern, known by `display_index`, sets `use_regex` on every entry, and ignores it.
    bare_regexes = entry.flag("use_regex") and not entry.has("display_index")
    keys = []
    for key in filter(None, (macros.fill(as_text(each) or "") for each in listed)):
        if bare_regexes and not is_regex(key) and _REGEX_SYNTAX.search(key):
            key = f"/{key}/" if entry.flag("case_sensitive") else f"/{key}/i"
        keys.append(key)
    return keys
