"""Votes, and the fingerprints that detect a vote file that was already imported."""

import hashlib
from collections.abc import Collection, Iterator, Sequence
from datetime import datetime
from typing import Literal, NamedTuple

from pydantic import Field

from domain.values import Value

Label = Literal["a", "b", "tie", "both_bad"]
SCORES: dict[Label, float] = {"a": 1, "b": 0, "tie": 0.5, "both_bad": 0.5}  # a's share


class Vote(NamedTuple):
    a: str
    b: str
    label: Label
    conversation: str | None = None
    voter: str = ""
    length_a: int | None = None  # of the reply, in characters
    length_b: int | None = None


class Matchup(NamedTuple):
    rival: str
    wins: int
    ties: int
    losses: int


class Imported(Value):
    added: int
    known: int
    against_itself: int
    outside: tuple[str, ...]  # models that are not submissions
    warnings: tuple[str, ...] = ()


class VoteImport(Value):
    id: str
    timestamp: datetime
    file_name: str | None = Field(default=None, description="Null if it was not recorded.")
    votes: int
    extends: str | None = Field(default=None, description="The import of the file's earlier rows.")
    undone: datetime | None = None
    replaced_by: str | None = Field(default=None, description="The import of the file after that.")

    @property
    def state(self) -> str:
        if self.replaced_by:
            return f"replaced by {self.replaced_by}"
        return "undone" if self.undone else "counts"


def fingerprints(rows: Sequence[str]) -> set[str]:
    """Fingerprint the whole file rather than each row, because identical rows are distinct votes.

    A reordered file counts as the same file only if most of its rows are distinct.
    """
    *_, in_order = _prefix_hashes(rows)
    *_, in_any_order = _prefix_hashes(sorted(rows))
    mostly_distinct = len(set(rows)) > max(20, len(rows) / 2)
    return {in_order, in_any_order} if mostly_distinct else {in_order}


def already_imported(
    rows: Sequence[str], own: Collection[str], known: Collection[str]
) -> dict[str, int]:
    """Map the fingerprint of each earlier file that `rows` starts with to its number of rows.

    This covers both the same file and one with rows appended. `own` is `fingerprints(rows)`.
    """
    found = dict.fromkeys(set(own) & set(known), len(rows))
    prefixes = enumerate(_prefix_hashes(rows), start=1)
    return found | {each: count for count, each in prefixes if each in known}


def _prefix_hashes(rows: Sequence[str]) -> Iterator[str]:
    digest = hashlib.sha256()
    for row in rows:
        digest.update(row.encode(errors="replace") + b"\0")
        yield digest.hexdigest()
