"""A vote, and how a file of them is recognised again."""

import hashlib
import json
from collections.abc import Collection, Iterator, Sequence
from typing import Literal, NamedTuple

from domain.values import Value

Label = Literal["a", "b", "tie", "both_bad"]
SCORES: dict[Label, float] = {"a": 1, "b": 0, "tie": 0.5, "both_bad": 0.5}  # a's share

_TOO_MANY_FOR_CHANCE = 100


class Vote(NamedTuple):
    a: str
    b: str
    label: Label
    conversation: str | None = None
    voter: str = ""


class Imported(Value):
    added: int
    known: int
    against_itself: int
    outside: tuple[str, ...]  # models that are no submissions


def fingerprints(votes: Sequence[Vote]) -> set[str]:
    """Equal rows are distinct votes, so it is a whole file that is remembered, not its rows."""
    *_, in_order = _chain(votes)
    *_, in_any_order = _chain(sorted(votes, key=_identity))
    return {in_order, in_any_order} if len(votes) >= _TOO_MANY_FOR_CHANCE else {in_order}


def already_imported(votes: Sequence[Vote], known: Collection[str]) -> int:
    """How many of the first votes were an earlier file: all of them, or those before it grew."""
    if any(fingerprint in known for fingerprint in fingerprints(votes)):
        return len(votes)
    return max((n for n, link in enumerate(_chain(votes), start=1) if link in known), default=0)


def _chain(votes: Sequence[Vote]) -> Iterator[str]:
    digest = hashlib.sha256()
    for vote in votes:
        digest.update(json.dumps(_identity(vote)).encode())
        yield digest.hexdigest()


def _identity(vote: Vote) -> tuple[str, ...]:
    return vote.a, vote.b, vote.label, vote.voter
