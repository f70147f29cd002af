"""A review, its pairs and votes, and which pair a voter sees next."""

from collections.abc import Collection, Mapping
from datetime import datetime
from random import Random
from typing import Literal, NamedTuple

from pydantic import Field

from domain.chat.conversation import Conversation
from domain.values import Input, Value

DEFAULT_VOTES_PER_PAIR = 3
MAX_VOTES_PER_PAIR = 100
MAX_PAIRS = 1000

Choice = Literal["a", "b", "tie"]
Position = Literal["first", "second", "tie"]  # all that a voter's page may say about a choice


class ReviewRequest(Input):
    votes_per_pair: int | None = Field(
        default=None,
        ge=1,
        le=MAX_VOTES_PER_PAIR,
        description=f"How many people should vote on each pair. At first {DEFAULT_VOTES_PER_PAIR}.",
    )


class Review(Value):
    id: str
    timestamp: datetime
    developer_uid: str
    judging_id: str  # the comparison that it was last opened from
    a: str
    b: str
    judge: str | None
    votes_per_pair: int
    identical_pairs: int
    failed_pairs: int
    link: str | None  # the path at which people vote, until it is closed


class Pair(Value):
    """A copy of one exchange, so that a vote always refers to the texts that the voter saw."""

    key: str
    conversation_id: str
    conversation: Conversation
    reply_a: str
    reply_b: str
    score: float | None  # a's share, by the judge


class PairScore(NamedTuple):
    """The part of a pair that the results need."""

    conversation_id: str
    score: float | None


class Vote(NamedTuple):
    pair: int  # its number in the review
    voter: str  # a pseudonym
    choice: Choice
    timestamp: datetime


class Ballot(Input):
    vote: Position


class ReplyOrder(NamedTuple):
    """The order in which one voter sees one pair."""

    first: Literal["a", "b"]
    second: Literal["a", "b"]

    @classmethod
    def drawn(cls, secret: str) -> "ReplyOrder":
        return Random(secret).choice([cls("a", "b"), cls("b", "a")])

    def replies(self, pair: Pair) -> tuple[str, str]:
        by_side = {"a": pair.reply_a, "b": pair.reply_b}
        return by_side[self.first], by_side[self.second]

    def choice(self, position: Position) -> Choice:
        if position == "tie":
            return "tie"
        return self.first if position == "first" else self.second

    def position(self, choice: Choice) -> Position:
        if choice == "tie":
            return "tie"
        return "first" if choice == self.first else "second"


def pairs_left(
    vote_counts: Mapping[int, int], voted: Collection[int], target: int, voter: str
) -> list[int]:
    """The pairs that still need this voter, least-voted first.

    Each voter has a fixed random order among equals, so simultaneous voters spread out.
    """
    numbers = sorted(vote_counts)
    Random(voter).shuffle(numbers)
    left = [number for number in numbers if number not in voted and vote_counts[number] < target]
    return sorted(left, key=vote_counts.__getitem__)


def judges_choice(score: float) -> Choice:
    if score == 0.5:
        return "tie"
    return "a" if score > 0.5 else "b"
