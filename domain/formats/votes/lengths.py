"""Reads the lengths of a vote's two replies from a row of a vote file."""

import re
from functools import lru_cache

from domain.formats.tables import Row

MAX_LENGTH = 2**31 - 1  # the ledger's largest integer

_SIDES = (("a", "b"), ("left", "right"), ("1", "2"))
_OUTCOME_SIDES = (("winner", "loser"),)
_MEASURES = ("length", "len", "response", "reply", "answer")  # A stated length comes first.
_WHOLE_NUMBER = re.compile(r"(\d{1,20}|\d{1,3}(?:[, ]\d{3}){1,6})(?:[.,]00?)?")


def read_lengths(row: Row, winner_first: bool) -> tuple[int, int] | None:
    """Return None if the row says nothing about them. Raise ValueError if it is invalid.

    `winner_first` is for rows that name a winner and a loser, where "a" could be either.
    """
    for measure, a, b in _columns(tuple(row), winner_first):
        if not (_is_empty(row.get(a)) and _is_empty(row.get(b))):
            read = _stated_length if measure.startswith("len") else _text_length
            return read(row.get(a), a), read(row.get(b), b)
    return None


@lru_cache(256)
def _columns(present: tuple[str, ...], winner_first: bool) -> list[tuple[str, str, str]]:
    candidates = (
        (measure, *pair)
        for measure in _MEASURES
        for a, b in (_OUTCOME_SIDES if winner_first else _SIDES)
        for pair in ((measure + a, measure + b), (a + measure, b + measure))
    )
    return [(measure, a, b) for measure, a, b in candidates if a in present or b in present]


def _stated_length(value: object, column: str) -> int:
    if _is_empty(value):
        raise ValueError(f"{column} is missing")
    text = " ".join(str(value).split())
    number = _WHOLE_NUMBER.fullmatch(text)
    length = int(re.sub(r"\D", "", number[1])) if number else None
    if length is None or length > MAX_LENGTH:
        raise ValueError(f"{column} is {text[:80]!r}. Write a whole number from 0 to {MAX_LENGTH}")
    return length


def _text_length(value: object, column: str) -> int:
    """A list holds the replies of several turns."""
    if value is None or value != value:  # NaN
        raise ValueError(f"{column} is missing")
    turns = value if isinstance(value, list) else [value]
    if not all(isinstance(turn, (str, int, float)) for turn in turns):
        raise ValueError(f"{column} should be text, or a list of texts")
    return sum(len(str(turn)) for turn in turns)


def _is_empty(value: object) -> bool:
    return value is None or value != value or (isinstance(value, str) and not value.strip())
