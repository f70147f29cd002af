"""The views of a reply that the rules read: its prose, its words and their n-grams."""

import re
import unicodedata
from collections.abc import Sequence

Words = tuple[str, ...]

_CODE = re.compile(r"```.*?(?:```|\Z)|`[^`\n]+`", re.DOTALL)
_WORD = re.compile(r"[^\W_]+(?:'[^\W_]+)*")
_STRAIGHT_QUOTES = str.maketrans("\u2018\u2019\u201c\u201d", "''\"\"")
_FILLER = ".,\u2026*_-\"'`"  # A question mark or an emoticon says something; these do not.


def is_empty(text: str) -> bool:
    visible = (each for each in text if unicodedata.category(each)[0] not in "CZ")
    return all(each in _FILLER for each in visible)


def prose(text: str) -> str:
    """The text with straight quotes and without code, in which repeats and markup are normal."""
    return _CODE.sub("\N{OBJECT REPLACEMENT CHARACTER}", text).translate(_STRAIGHT_QUOTES).strip()


def words(text: str) -> Words:
    return tuple(_WORD.findall(text.translate(_STRAIGHT_QUOTES).casefold()))


def ngrams(sequence: Sequence[str], size: int) -> list[Words]:
    return list(zip(*(sequence[start:] for start in range(size)), strict=False))


def word_set(listed: str) -> frozenset[str]:
    return frozenset(listed.split())
