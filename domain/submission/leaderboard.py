"""The leaderboard response and its filters."""

import re
from datetime import UTC, date, datetime, time
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, field_validator

from domain.arena.standing import LengthEffect, Standing
from domain.submission.lifecycle import Status
from domain.submission.record import ClientRecord
from domain.values import Input, Text, Timestamp, Value

HUMAN_BOARD = "human"  # the board for human votes; each model judge has its own board
LENGTH_BOARD = "length"  # the human votes, with the taste for length controlled for
MAX_SEARCH_CHARACTERS = 500

Sort = Literal[
    "rating", "length_controlled", "battles", "won", "throughput", "friendly", "size", "date"
]

_SIZE = r"(\d{1,4}(?:\.\d+)?)([MB])"
_UNITS = {"M": 1e6, "B": 1e9}


def _restore_plus_sign(value: Any) -> Any:
    """In a hand-typed query string, the + of a UTC offset arrives as a space."""
    return re.sub(r"(T[\d:.]+) (\d\d:?\d\d)$", r"\1+\2", value) if isinstance(value, str) else value


def _end_of_day(value: Any) -> Any:
    whole_day = isinstance(value, str) and re.fullmatch(r"\d{4}-\d\d-\d\d", value)
    return (
        datetime.combine(date.fromisoformat(value), time.max)
        if whole_day
        else _restore_plus_sign(value)
    )


class Filters(Input):
    start_date: Annotated[datetime, BeforeValidator(_restore_plus_sign)] | None = None
    end_date: Annotated[datetime, BeforeValidator(_end_of_day)] | None = None
    developer_uid: Text | None = None
    size: str | None = Field(default=None, description="Such as 135M, 7B-13B, or -1B.")
    status: Status | None = None
    search: Text | None = Field(
        default=None,
        max_length=MAX_SEARCH_CHARACTERS,
        description="Words in any order, each part of an id, a name, a repo, an alias or a "
        "developer's name. Case and accents are ignored.",
    )
    sort: Sort = "rating"
    reverse: bool = Field(default=False, description="Lowest first.")
    realtime: bool = Field(default=False, description="Ignored. Chaiverse clients send it.")
    limit: int | None = Field(default=None, ge=1, lt=2**31)
    offset: int = Field(default=0, ge=0, lt=2**31)

    @field_validator("start_date", "end_date")
    @classmethod
    def _in_utc(cls, moment: datetime | None) -> datetime | None:
        if moment is None:
            return None
        if not 1970 <= moment.year < 9999:
            raise ValueError("should be between the years 1970 and 9998")
        return moment.replace(tzinfo=moment.tzinfo or UTC).astimezone(UTC)

    @field_validator("size")
    @classmethod
    def _check_size(cls, size: str | None) -> str | None:
        if size and not re.fullmatch(f"{_SIZE}|({_SIZE})?-({_SIZE})?", size.upper()):
            raise ValueError("should be a size such as 135M, or a range such as 7B-13B or -1B")
        return size and size.upper()

    @property
    def is_filtered(self) -> bool:
        chosen = (self.start_date, self.end_date, self.developer_uid, self.size, self.status)
        return any((*chosen, self.search))

    @property
    def parameters(self) -> tuple[float, float]:
        """The range of parameter counts that round to the sizes: 7B is 6.5 to 7.5 billion."""
        ends = (self.size or "").split("-")
        return _size_bound(ends[0], -0.5) or 0, _size_bound(ends[-1], 0.5) or 1e18


def _size_bound(size: str, side: float) -> float | None:
    if not size:
        return None
    number = float(size[:-1])
    decimals = len(size[:-1].partition(".")[2])
    edge = (number + side / 10**decimals) * _UNITS[size[-1]]
    # Just below a billion, sizes are shown in millions.
    return 999.5e6 if (size, side) == ("1B", -0.5) else edge


class Leaderboard(Value):
    timestamp: Timestamp | None = Field(description="When the ratings were last computed.")
    votes: int
    left_out: int = Field(default=0, description="Votes that screening or an admin has left out.")
    groups: int = Field(
        description="Ratings are comparable only within one group of linked models."
    )
    length_effect: LengthEffect | None = Field(
        default=None, description="The voters' taste for length."
    )
    leaderboard_rows: tuple[ClientRecord, ...]
    outside: tuple[Standing, ...] = Field(description="Models known only from imported votes.")
    outside_length_controlled: tuple[Standing, ...] = Field(
        default=(), description="The length-controlled standings of `outside`."
    )
