"""A vote, and how a file of them is recognised again."""

import hashlib
from collections.abc import Collection, Iterator, Sequence
from typing import Literal, NamedTuple

from domain.values import Value

Label = Literal["a", "b", "tie", "both_bad"]
SCORES: dict[Label, float] = {"a": 1, "b": 0, "tie": 0.5, "both_bad": 0.5}  # a's share


class Vote(NamedTuple):
    a: str
    b: str
    label: Label
    conversation: str | None = None
    voter: str = ""


class Matchup(NamedTuple):
    rival: str
    wins: int
    ties: int
    losses: int


class Imported(Value):
    added: int
    known: int
    against_itself: int
    outside: tuple[str, ...]  # models that are no submissions


def fingerprints(rows: Sequence[str]) -> set[str]:
    """Equal rows are distinct votes, so it is a whole file that is remembered, not its rows.

    Only where most rows are unlike do the same rows in another order mean the same file.
    """
    *_, in_order = _chain(rows)
    *_, in_any_order = _chain(sorted(rows))
    return {in_order, in_any_order} if len(set(rows)) > max(20, len(rows) / 2) else {in_order}


def already_imported(
    rows: Sequence[str], own: Collection[str], known: Collection[str]
) -> tuple[int, str | None]:
    """How many of the first rows were an earlier file, and that file's fingerprint.

    It is all of them, or those before the file grew. `own` are the rows' fingerprints.
    """
    if same := next((fingerprint for fingerprint in own if fingerprint in known), None):
        return len(rows), same
    starts = ((count, link) for count, link in enumerate(_chain(rows), start=1) if link in known)
    return max(starts, default=(0, None))


def _chain(rows: Sequence[str]) -> Iterator[str]:
    digest = hashlib.sha256()
    for row in rows:
        digest.update(row.encode(errors="replace") + b"\0")
        yield digest.hexdigest()
