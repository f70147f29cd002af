"""Where votes come from, and what screening and admins have found or decided about that."""

from datetime import datetime
from typing import Literal, NamedTuple, Self

from pydantic import Field, computed_field

from domain.errors import InvalidInput
from domain.values import Input, Name, Value, counted

Kind = Literal["voter", "address", "developer"]
Decision = Literal["voided", "cleared", "screened"]  # the last takes back either of the others

# The column of the votes that names a source of each kind.
COLUMNS: dict[Kind, str] = {"voter": "voter", "address": "address", "developer": "developer_uid"}


class Source(NamedTuple):
    """A voter, or a group: the anonymous voters at one address, or one developer's users."""

    kind: Kind
    name: str

    @classmethod
    def parse(cls, text: str) -> Self:
        kind, _, name = text.strip().partition(":")
        if kind not in COLUMNS or not name:
            raise InvalidInput(
                f"{text[:100]!r} does not name a voter or a group.",
                "Write voter:ID, address:ID or developer:NAME, as `paddock voters` shows.",
            )
        return cls(kind, name)

    def __str__(self) -> str:
        return f"{self.kind}:{self.name}"


class SourceSummary(Value):
    kind: Kind
    name: str = Field(description="A developer's name, or the keyed hash of a voter or address.")
    voters: int
    votes: int

    @property
    def source(self) -> Source:
        return Source(self.kind, self.name)

    @property
    def size(self) -> str:
        votes = counted(self.votes, "vote")
        return votes if self.kind == "voter" else f"{votes} from {counted(self.voters, 'voter')}"


class Finding(SourceSummary):
    """A source whose votes favour or bury one contestant beyond chance and taste."""

    group: str | None = Field(description="The address or developer of a voter's latest vote.")
    contestant: str
    battles: int = Field(description="The source's votes on that contestant.")
    wins: float = Field(description="A tie is half a win.")
    expected_wins: float = Field(description="As predicted from other people's votes.")
    evidence: float = Field(description="The base-10 logarithm of the e-value.")
    all_votes: bool = Field(description="If false, only its votes on that contestant are flagged.")

    @property
    def scope(self) -> str:
        return "all of its votes" if self.all_votes else f"its votes on {self.contestant}"

    @computed_field  # type: ignore[prop-decorator]
    @property
    def reason(self) -> str:
        wins = f"{self.wins:,.1f}".removesuffix(".0")
        verb = "won" if self.wins > self.expected_wins else "won only"
        return (
            f"{verb} {wins} of {self.battles:,} for {self.contestant}, "
            f"where others' votes predict {self.expected_wins:,.0f}"
        )


class Flag(Finding):
    left_out: bool = Field(description="Whether its votes are left out for this.")


class DecisionRequest(Input):
    source: Name = Field(
        description="`voter:ID`, `address:ID`, `developer:NAME`, `file:NAME` or "
        "`user:DEVELOPER/USER_ID`."
    )
    decision: Decision = Field(description="`screened` takes back `voided` or `cleared`.")


class DecidedSource(SourceSummary):
    decision: Decision
    admin: str
    timestamp: datetime


class ScreeningReport(Value):
    timestamp: datetime | None = Field(description="When the votes were last screened.")
    screen_voters: bool = Field(description="The setting: whether flagged votes are left out.")
    left_out: int = Field(description="Votes left out by screening or by an admin.")
    flagged: tuple[Flag, ...]
    decided: tuple[DecidedSource, ...]
    most_active: tuple[SourceSummary, ...]

    @property
    def summary(self) -> str:
        fate = "are left out" if self.screen_voters else "still count: `screen_voters` is off"
        return f"Flagged votes {fate}. Votes left out in all: {self.left_out:,}."
