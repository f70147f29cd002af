"""What the tables share."""

from datetime import UTC, datetime
from typing import Any

from sqlalchemy import (
    JSON,
    Column,
    DateTime,
    Dialect,
    ForeignKey,
    Integer,
    MetaData,
    Text,
    TypeDecorator,
)

metadata = MetaData()
Document = JSON(none_as_null=True)


class Utc(TypeDecorator[datetime]):
    """Always UTC: SQLite drops the time zone, and PostgreSQL returns that of its session."""

    impl = DateTime(timezone=True)
    cache_ok = True

    def process_result_value(self, value: datetime | None, dialect: Dialect) -> datetime | None:
        return value and (value.astimezone(UTC) if value.tzinfo else value.replace(tzinfo=UTC))


def required(name: str, kind: Any = Text, index: bool = False) -> Column[Any]:
    return Column(name, kind, nullable=False, index=index)


def submission_id(primary_key: bool = False) -> Column[str]:
    return Column(
        "submission_id",
        Text,
        ForeignKey("submissions.id"),
        nullable=False,
        primary_key=primary_key,
        index=not primary_key,
    )


def restart_state() -> list[Column[Any]]:
    """With `outcome` and `failure`, the columns that `blocks.ledger.runs.RunState` needs."""
    return [
        Column("prefect_run_id", Text),
        Column("restarts", Integer, nullable=False, server_default="0"),
        Column("due", Utc),
    ]
