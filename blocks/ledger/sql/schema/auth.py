"""API keys and the console's sessions."""

from sqlalchemy import (
    Boolean,
    Column,
    ForeignKey,
    Table,
    Text,
)

from blocks.ledger.sql.schema.columns import Utc, metadata, required

keys = Table(
    "keys",
    metadata,
    Column("id", Text, primary_key=True),
    Column("digest", Text, nullable=False, unique=True),
    required("developer_uid"),
    required("admin", Boolean),
    required("created", Utc),
    Column("revoked", Utc),
)

sessions = Table(
    "sessions",
    metadata,
    Column("digest", Text, primary_key=True),
    Column("key_id", Text, ForeignKey("keys.id", ondelete="CASCADE"), nullable=False),
    required("is_link", Boolean),
    required("expires", Utc),
)
