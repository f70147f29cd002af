"""Reads the fields of a record that another tool wrote."""

import unicodedata
from collections.abc import Mapping
from typing import Any

from domain.errors import InvalidInput
from domain.formats.tables import column_name

_TRUE = ("true", "1", "1.0", "yes")


class Fields:
    """Keys match however they are spelled (`first_mes`, `firstMes`), and null means missing.

    Where a method takes several keys, it reads the first one that is present and not empty.
    """

    def __init__(self, record: Mapping[str, Any]) -> None:
        normalized = [(column_name(str(key)), value) for key, value in record.items()]
        self._keys = {key for key, _ in normalized}
        self._values = {
            key: value
            for key, value in normalized
            if value is not None and value == value  # pandas writes NaN for null.
        }

    def __or__(self, other: "Fields") -> "Fields":
        return Fields(dict.fromkeys(self._keys | other._keys) | self._values | other._values)

    def key(self, *keys: str) -> str | None:
        present = [key for key in keys if column_name(key) in self._values]
        for key in present:
            if self._values[column_name(key)] != "":
                return key
        return present[0] if present else None

    def has(self, *keys: str) -> bool:
        return not self._values.keys().isdisjoint(map(column_name, keys))

    def mentions(self, *keys: str) -> bool:
        """Like `has`, but null counts too."""
        return not self._keys.isdisjoint(map(column_name, keys))

    def get(self, *keys: str) -> Any:
        return self._values.get(column_name(self.key(*keys) or keys[0]))

    def text(self, *keys: str) -> str:
        value = self.get(*keys)
        text = "" if value is None else as_text(value)
        if text is None:
            raise InvalidInput(f"{self.key(*keys)} is not text.")
        return text

    def speaker(self, *keys: str) -> str | None:
        """A name, normalized so that two that look the same are one speaker."""
        return unicodedata.normalize("NFC", self.text(*keys)).strip() or None

    def flag(self, *keys: str, default: bool = False) -> bool:
        value = self.get(*keys)
        return default if value is None else str(value).strip().lower() in _TRUE

    def number(self, *keys: str) -> int | None:
        value = self.get(*keys)
        try:
            return None if value in (None, "") else int(float(value))
        except (TypeError, ValueError, OverflowError):
            raise InvalidInput(f"{self.key(*keys)} is not a number.") from None

    def nested(self, *keys: str) -> "Fields":
        value = self.get(*keys)
        return Fields(value if isinstance(value, dict) else {})


def as_text(value: Any) -> str | None:
    """Read text, a number, or a list of lines or of OpenAI's text parts. Otherwise, None."""
    if isinstance(value, str):
        return value
    if isinstance(value, int | float) and not isinstance(value, bool):
        return str(value)
    if isinstance(value, list):
        lines = [part.get("text") if isinstance(part, dict) else part for part in value]
        if all(isinstance(line, str) for line in lines):
            return "\n".join(map(str, lines))
    return None
