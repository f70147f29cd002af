"""The board of keep rates."""

from pydantic import Field

from domain.values import Timestamp, Value

MAX_POSITION = 4  # Later replies are counted with this one.
GROUPS_NOTE = "Groups were never awake together, so different chats may explain a gap between them."


class KeepRate(Value):
    submission_id: str
    keep_rate: float = Field(description="Adjusted for position, and for who was chatting when.")
    interval: tuple[float, float] = Field(description="95%, clustered by conversation.")
    rank: int = Field(description="1 + those in its group that are significantly better.")
    group: int = Field(description="Only models of one group were drawn against each other.")
    kept: int
    discarded: int
    conversations: int


class PositionRate(Value):
    position: int = Field(description=f"1 is a turn's first reply. {MAX_POSITION} includes later.")
    kept: int
    discarded: int


class KeepRates(Value):
    timestamp: Timestamp | None = Field(default=None, description="Null until the first fit.")
    rows: tuple[KeepRate, ...] = ()
    positions: tuple[PositionRate, ...] = ()
    left_out: int = Field(
        default=0, description="Replies to voided voters, or to own models' keys."
    )

    @property
    def replies(self) -> int:
        return sum(row.kept + row.discarded for row in self.rows)

    @property
    def has_groups(self) -> bool:
        return any(row.group > 1 for row in self.rows)
