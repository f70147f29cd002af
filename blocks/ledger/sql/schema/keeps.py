"""The replies of the model `arena`, and which of them were kept."""

from sqlalchemy import Boolean, Column, ForeignKey, Index, Integer, Table, Text

from blocks.ledger.sql.schema.columns import Document, Utc, metadata, required

turns = Table(
    "arena_turns",
    metadata,
    Column("id", Text, primary_key=True),
    required("timestamp", Utc),
    *map(required, ("developer_uid", "voter", "conversation_id", "context")),
    required("signature", Document),
    Column("decided", Utc, index=True),  # when a reply was last marked as kept
    Column("conversation", Document),
    Index("ix_arena_turns_context", "context", "timestamp"),
)

offers = Table(
    "arena_offers",
    metadata,
    Column("turn_id", Text, ForeignKey("arena_turns.id", ondelete="CASCADE"), primary_key=True),
    Column("position", Integer, primary_key=True, autoincrement=False),
    required("choice", Integer),
    *map(required, ("submission_id", "pool")),
    required("fingerprint", index=True),
    Column("outcome", Text),
    *(required(name, Boolean) for name in ("stopped", "edited")),
    required("text"),
)

# One row: the latest fit.
keep_rates = Table(
    "keep_rates",
    metadata,
    Column("timestamp", Utc, primary_key=True),
    required("board", Document),
)
