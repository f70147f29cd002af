"""Fills in the macros of character cards, such as `{{char}}` and `{{user}}`."""

import re
from collections.abc import Callable
from dataclasses import dataclass

_CHARACTER = re.compile(r"\{\{ *char *\}\}|<bot>|<char>", re.IGNORECASE)
_USER = re.compile(r"\{\{ *user *\}\}|<user>", re.IGNORECASE)
_MACRO = re.compile(r"\{\{\s*+(//|\w+)\s*+(::?)?([^{}]*+)\}\}")
_CONSTANTS = {
    "newline": "\n",
    **dict.fromkeys(("//", "comment", "hidden_key", "noop", "trim"), ""),
    "original": "",  # the client's own system prompt, which Paddock does not have
}


@dataclass(frozen=True)
class Macros:
    character: str
    user: str
    note: Callable[[str], None]

    def fill(self, text: str) -> str:
        text = _CHARACTER.sub(lambda _: self.character, text)
        text = _USER.sub(lambda _: self.user, text)
        return _MACRO.sub(self._value, text).replace("\r\n", "\n").strip()

    def _value(self, macro: re.Match[str]) -> str:
        name, colons, argument = macro.groups()
        name = name.lower()
        if name in _CONSTANTS:
            return _CONSTANTS[name]
        if name == "reverse":
            return argument[::-1]
        if name in ("random", "pick") and argument:
            self.note("{{" + name + "}} always gives its first option.")
            separator = "::" if colons == "::" and "::" in argument else r"(?<!\\),"
            return re.split(separator, argument)[0].replace("\\,", ",").strip()
        self.note("the macro {{" + name[:40] + "}} is not supported, and stays as text.")
        return macro[0]
