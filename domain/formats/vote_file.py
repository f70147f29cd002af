"""Reads votes in the columns and labels of public arenas."""

import re
import unicodedata
from collections.abc import Collection
from functools import lru_cache
from typing import NamedTuple

from domain.arena.votes import Label, Vote
from domain.errors import InvalidInput
from domain.formats.tables import Row, column_name, read_table

MAX_MODELS = 5000  # The fit's memory grows with their square.

_SIDES = (
    ("modela", "modelb"),
    ("left", "right"),
    ("leftmodel", "rightmodel"),
    ("modelleft", "modelright"),
    ("a", "b"),
    ("model1", "model2"),
)
_OUTCOMES = ("winner", "vote", "result", "outcome", "label", "choice", "preference")
_ONE_HOT: dict[str, Label] = {"winnermodela": "a", "winnermodelb": "b", "winnertie": "tie"}
_YES = ("1", "1.0", "true", "yes")
_VOTERS = ("voter", "worker", "judge", "userid", "annotator")
_LABELS: dict[str, Label] = {
    **dict.fromkeys(("a", "left", "modela", "model1", "leftvote"), "a"),
    **dict.fromkeys(("b", "right", "modelb", "model2", "rightvote"), "b"),
    **dict.fromkeys(("tie", "draw", "equal", "bothgood", "tievote"), "tie"),
    **dict.fromkeys(("bothbad", "tiebothbad", "neither", "bothbadvote"), "both_bad"),
}


class VoteFile(NamedTuple):
    votes: list[Vote]
    rows: list[str]  # all that each vote's row says, by which it is known again
    first_lines: dict[str, int]  # of each model
    against_itself: int  # Such rows say nothing, and are left out.


def read_votes(content: bytes, name: str, cluster: str | None = None) -> VoteFile:
    """`cluster` names the column that says which votes are on one conversation."""
    votes, rows, against_itself = [], [], 0
    lines: dict[str, int] = {}
    spellings: dict[str, str] = {}
    for line, row in read_table(content, name, lambda columns: bool(_sides(columns))):
        try:
            vote = _vote(row, cluster)
            for model in (vote.a, vote.b):
                if (other := spellings.setdefault(model.casefold(), model)) != model:
                    raise ValueError(
                        f"{model!r} is spelt {other!r} on line {lines[other]}. Use one spelling"
                    )
                lines.setdefault(model, line)
            if len(lines) > MAX_MODELS:
                raise ValueError(f"more than {MAX_MODELS:,} models. Are those the right columns")
        except ValueError as error:
            raise InvalidInput(f"{name}, line {line}: {error}.") from None
        if vote.a == vote.b:
            against_itself += 1
        else:
            votes.append(vote)
            rows.append(_whole(row))
    if not votes:
        raise InvalidInput(f"{name} holds no votes between two models.")
    return VoteFile(votes, rows, lines, against_itself)


def _sides(columns: Collection[str]) -> tuple[str, str] | None:
    pairs = (*_SIDES, ("winner", "loser"))
    return next((pair for pair in pairs if pair[0] in columns and pair[1] in columns), None)


def _vote(row: Row, cluster: str | None) -> Vote:
    if (sides := _sides(row)) is None:
        raise ValueError(
            f"no columns name the two models (there are: {', '.join(row)[:200]}). "
            "Call them model_a and model_b, or left and right"
        )
    a, b = _required(row, sides[0]), _required(row, sides[1])
    if cluster and column_name(cluster) not in row:
        raise ValueError(f"no column {cluster!r} to cluster by (there are: {', '.join(row)[:200]})")
    conversation = _text(row[column_name(cluster)]) if cluster else None
    if conversation == "":
        raise ValueError(f"{cluster} is empty")
    for column in ("count", "weight", "votes"):
        if _text(row.get(column)) not in ("", "1", "1.0"):
            raise ValueError(f"{column} is not 1. Write one row for each vote")
    return Vote(
        a=a,
        b=b,
        label=_tie_or_win(row) if sides[0] == "winner" else _label(row, a, b),
        conversation=conversation,
        voter=next((_text(row[key]) for key in _VOTERS if key in row), ""),
    )


def _tie_or_win(row: Row) -> Label:
    """Beside a winner and a loser, a column may still say that it was a tie."""
    if any(_text(row.get(key)).lower() in _YES for key in ("tie", "draw", "istie")):
        return "tie"
    said = (_LABELS.get(column_name(_text(row.get(key)))) for key in _OUTCOMES[1:])
    return next((label for label in said if label in ("tie", "both_bad")), "a")


def _label(row: Row, a: str, b: str) -> Label:
    if (column := next((key for key in _OUTCOMES if key in row), None)) is None:
        if not row.keys() & _ONE_HOT.keys():
            raise ValueError("no column says who won. Call it winner")
        marks = {key: _text(row.get(key)).lower() for key in _ONE_HOT}
        marked = [key for key in _ONE_HOT if marks[key] in _YES]
        if len(marked) != 1:
            raise ValueError("exactly one of winner_model_a, winner_model_b, winner_tie must be 1")
        return _ONE_HOT[marked[0]]

    said = _required(row, column)
    by_word = _LABELS.get(column_name(said))
    names: dict[str, Label] = {b.casefold(): "b", a.casefold(): "a"}
    by_name = names.get(said.casefold())
    if by_word:
        by_name = {column_name(name): side for name, side in names.items()}.get(column_name(said))
    if by_word and by_name and by_word != by_name:
        raise ValueError(f"{column} {said!r} could be a side or a model. Write left or right")
    if label := by_word or by_name:
        return label
    raise ValueError(
        f"{column} is {said[:80]!r}. Write left, right, model_a, model_b, tie, both_bad, "
        "or the winner's name"
    )


def _required(row: Row, column: str) -> str:
    value = row[column]
    if isinstance(value, (dict, list, bool)):
        raise ValueError(f"{column} should be text")
    if not (text := _text(value)):
        raise ValueError(f"{column} is empty")
    return text


def _whole(row: Row) -> str:
    return repr(sorted((key, text) for key in row if key and (text := _text(row[key])[:200])))


def _text(value: object) -> str:
    """pandas writes a missing value as NaN, and a whole number beside one as 1.0."""
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    return "" if value is None or value != value else _tidy(str(value)[:1000])


@lru_cache(2**16)
def _tidy(text: str) -> str:
    """Without what cannot be seen, so that what looks the same is the same."""
    uncoloured = re.sub(r"\x1b\[[\d;]*m", "", text)
    if uncoloured.isascii() and uncoloured.isprintable():
        return " ".join(uncoloured.split())
    seen = "".join(c for c in uncoloured if c.isspace() or unicodedata.category(c)[0] != "C")
    return " ".join(unicodedata.normalize("NFC", seen).split())
