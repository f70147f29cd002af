"""Reads vote files, accepting the column names and labels that public arenas use."""

import re
import unicodedata
from collections.abc import Collection, Sequence
from functools import lru_cache
from typing import NamedTuple

from domain.arena.votes import Label, Vote
from domain.errors import InvalidInput
from domain.formats.tables import Row, column_name, read_table
from domain.formats.votes.lengths import read_lengths

MAX_MODELS = 5000  # The rating fit needs memory quadratic in the number of models.

_SIDES = (
    ("modela", "modelb"),
    ("left", "right"),
    ("leftmodel", "rightmodel"),
    ("modelleft", "modelright"),
    ("a", "b"),
    ("model1", "model2"),
)
_WINNER_AND_LOSER = ("winner", "loser")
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
    rows: list[str]  # each vote's normalized row, used to recognize a repeated import
    first_places: dict[str, str]  # the line or row on which each model first appears
    against_itself: int  # rows skipped because both sides are the same model
    # Why a vote's lengths could not be read. It still counts where length is not controlled for.
    length_errors: Sequence[str] = ()


def read_votes(content: bytes, name: str, cluster: str | None = None) -> VoteFile:
    """Read a vote file. `cluster` names the column that identifies a vote's conversation."""
    votes = []
    rows = []
    against_itself = 0
    length_errors = []
    places: dict[str, str] = {}
    spellings: dict[str, str] = {}
    for place, row in read_table(content, name, lambda columns: bool(_sides(columns))):
        try:
            vote = _vote(row, cluster)
            canonical = _canonical(row)
            for model in (vote.a, vote.b):
                other = spellings.setdefault(model.casefold(), model)
                if other != model:
                    raise ValueError(
                        f"{model!r} is spelled {other!r} on {places[other]}. Use one spelling"
                    )
                places.setdefault(model, place)
            if len(places) > MAX_MODELS:
                raise ValueError(f"more than {MAX_MODELS:,} models. Check the model columns")
        except ValueError as error:
            raise InvalidInput(f"{name}, {place}: {error}.") from None
        except RecursionError:  # A cell that was just shallow enough to parse.
            raise InvalidInput(f"{name}, {place}: nested too deeply.") from None
        if vote.a == vote.b:
            against_itself += 1
            continue
        try:
            vote = _with_lengths(vote, row)
        except ValueError as error:
            length_errors.append(f"{name}, {place}: {error}.")
        votes.append(vote)
        rows.append(canonical)
    if not votes:
        raise InvalidInput(f"{name} contains no votes between two models.")
    return VoteFile(votes, rows, places, against_itself, length_errors)


def _sides(columns: Collection[str]) -> tuple[str, str] | None:
    pairs = (*_SIDES, _WINNER_AND_LOSER)
    return next((pair for pair in pairs if pair[0] in columns and pair[1] in columns), None)


def _vote(row: Row, cluster: str | None) -> Vote:
    if (sides := _sides(row)) is None:
        raise ValueError(
            f"no columns name the two models (there are: {', '.join(row)[:200]}). "
            "Call them model_a and model_b, or left and right"
        )
    a = _required(row, sides[0])
    b = _required(row, sides[1])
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
        label=_tie_or_win(row) if sides == _WINNER_AND_LOSER else _label(row, a, b),
        conversation=conversation,
        voter=next((_text(row[key]) for key in _VOTERS if key in row), ""),
    )


def _with_lengths(vote: Vote, row: Row) -> Vote:
    lengths = read_lengths(row, winner_first=_sides(row) == _WINNER_AND_LOSER)
    return vote._replace(length_a=lengths[0], length_b=lengths[1]) if lengths else vote


def _tie_or_win(row: Row) -> Label:
    """Label a winner/loser row, where another column may still mark a tie."""
    if any(_text(row.get(key)).lower() in _YES for key in ("tie", "draw", "istie")):
        return "tie"
    labels = (_LABELS.get(column_name(_text(row.get(key)))) for key in _OUTCOMES[1:])
    return next((label for label in labels if label in ("tie", "both_bad")), "a")


def _one_hot_label(row: Row) -> Label:
    if not row.keys() & _ONE_HOT.keys():
        raise ValueError("no column says who won. Call it winner")
    marked = [key for key in _ONE_HOT if _text(row.get(key)).lower() in _YES]
    if len(marked) != 1:
        raise ValueError("exactly one of winner_model_a, winner_model_b, winner_tie must be 1")
    return _ONE_HOT[marked[0]]


def _label(row: Row, a: str, b: str) -> Label:
    column = next((key for key in _OUTCOMES if key in row), None)
    if column is None:
        return _one_hot_label(row)

    outcome = _required(row, column)
    by_word = _LABELS.get(column_name(outcome))
    names: dict[str, Label] = {b.casefold(): "b", a.casefold(): "a"}
    by_name = names.get(outcome.casefold())
    if by_word:  # "model_1" is also ambiguous next to a model called "Model 1".
        normalized_names = {column_name(name): side for name, side in names.items()}
        by_name = normalized_names.get(column_name(outcome))
    if by_word and by_name and by_word != by_name:
        raise ValueError(f"{column} {outcome!r} could be a side or a model. Write left or right")
    if label := by_word or by_name:
        return label
    raise ValueError(
        f"{column} is {outcome[:80]!r}. Write left, right, model_a, model_b, tie, both_bad, "
        "or the winner's name"
    )


def _required(row: Row, column: str) -> str:
    value = row[column]
    if isinstance(value, (dict, list, bool)):
        raise ValueError(f"{column} should be text")
    if not (text := _text(value)):
        raise ValueError(f"{column} is empty")
    return text


def _canonical(row: Row) -> str:
    """Stored file fingerprints are hashes of this text, so its format must not change."""
    cells = ((key, _text(value)[:200]) for key, value in row.items())
    return repr(sorted((key, text) for key, text in cells if key and text))


def _text(value: object) -> str:
    """pandas writes a missing value as NaN, and the integers in the same column as 1.0."""
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    if value is None or value != value:  # NaN
        return ""
    return _normalize(str(value)[:1000])


@lru_cache(2**16)
def _normalize(text: str) -> str:
    """Strip ANSI colors and invisible characters, so that names that look equal are equal."""
    plain = re.sub(r"\x1b\[[\d;]*m", "", text)
    if plain.isascii() and plain.isprintable():
        return " ".join(plain.split())
    visible = "".join(c for c in plain if c.isspace() or unicodedata.category(c)[0] != "C")
    return " ".join(unicodedata.normalize("NFC", visible).split())
