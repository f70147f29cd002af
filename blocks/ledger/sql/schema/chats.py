"""Conversations in the console."""

from sqlalchemy import Column, ForeignKey, Integer, Table, Text

from blocks.ledger.sql.schema.columns import Document, Utc, metadata, required

chats = Table(
    "chats",
    metadata,
    Column("id", Text, primary_key=True),
    required("owner", index=True),
    Column("submission_id", Text, ForeignKey("submissions.id")),  # null in the arena
    required("updated", Utc, index=True),
    required("turn", Integer),
    Column("claimed_until", Utc),  # While it is in the future, a process is getting the reply.
    required("title"),
    required("preview"),
    required("state", Document),
)

refused_forms = Table(
    "refused_forms",
    metadata,
    Column("id", Text, primary_key=True),
    required("owner"),
    required("timestamp", Utc),
    required("refusal", Document),
)
