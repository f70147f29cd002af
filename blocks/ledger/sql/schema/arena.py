"""Battles, votes and leaderboards."""

from typing import Any

from sqlalchemy import (
    Boolean,
    Column,
    Float,
    ForeignKey,
    Index,
    Integer,
    Table,
    Text,
    false,
)

from blocks.ledger.sql.schema.columns import Document, Utc, metadata, required, submission_id

battles = Table(
    "battles",
    metadata,
    Column("id", Text, primary_key=True),
    required("timestamp", Utc),
    *map(required, ("developer_uid", "voter", "conversation_id", "a", "b", "reply_a", "reply_b")),
    required("conversation", Document),
    Column("truncated_a", Document, nullable=False, server_default="{}"),
    Column("truncated_b", Document, nullable=False, server_default="{}"),
)

# Separate from the battles' texts, so that a million votes are quick to read.
votes = Table(
    "votes",
    metadata,
    Column("id", Integer, primary_key=True),
    Column("battle_id", Text, ForeignKey("battles.id"), unique=True),  # null if imported
    required("timestamp", Utc),
    *map(required, ("a", "b", "label", "voter")),
    Column("conversation", Text),
    Column("developer_uid", Text),
    Column("import_id", Text),
    Column("length_a", Integer),
    Column("length_b", Integer),
    Column("address", Text),  # a keyed hash; only for anonymous voters
    Index("ix_votes_a", "a", "b", "label"),
    Index("ix_votes_b", "b", "a", "label"),
)

feedback = Table(
    "feedback",
    metadata,
    Column("id", Integer, primary_key=True),
    submission_id(),
    required("timestamp", Utc),
    required("voter"),
    required("chat"),  # the conversation's key
    required("conversation", Document),
    required("thumbs_up", Boolean),
    Column("text", Text),
)

imports = Table(
    "imports",
    metadata,
    Column("fingerprint", Text, primary_key=True),
    required("timestamp", Utc),
    Column("cluster_prefix", Text, nullable=False, server_default=""),  # kept as the file grows
    Column("import_id", Text),
)

finished_imports = Table(
    "finished_imports",
    metadata,
    Column("id", Text, primary_key=True),
    required("timestamp", Utc),
    Column("file_name", Text),
    required("votes", Integer),
    Column("extends", Text),  # the import that holds the file's earlier rows
    Column("undone", Utc),
    Column("replaced_by", Text),
)

# The votes of an import do not count while it has a row here.
unfinished_imports = Table(
    "unfinished_imports",
    metadata,
    Column("id", Text, primary_key=True),
    Column("discarded", Boolean, nullable=False, server_default=false()),
)

# What the latest screening found. Each run of `leaderboard` replaces these rows.
flags = Table(
    "flags",
    metadata,
    Column("kind", Text, primary_key=True),
    Column("name", Text, primary_key=True),
    Column("contestant", Text),  # null if all of the source's votes are flagged
    required("finding", Document),
    required("left_out", Boolean),
)

source_decisions = Table(
    "source_decisions",
    metadata,
    Column("kind", Text, primary_key=True),
    Column("name", Text, primary_key=True),
    required("decision"),
    required("admin"),
    required("timestamp", Utc),
)

boards = Table(
    "boards",
    metadata,
    Column("board", Text, primary_key=True),
    required("timestamp", Utc),
    required("votes", Integer),
    required("groups", Integer),
    Column("left_out", Integer, nullable=False, server_default="0"),
    Column("length_effect", Document),
)


def _standing() -> list[Column[Any]]:
    return [
        *(required(name, Float) for name in ("rating", "low", "high", "doubt", "wins")),
        required("battles", Integer),
        required("group", Integer),
        Column("rank", Integer),
    ]


standings = Table(
    "standings",
    metadata,
    Column("board", Text, primary_key=True),
    Column("name", Text, primary_key=True),
    *_standing(),
)

past_standings = Table(
    "past_standings",
    metadata,
    Column("id", Integer, primary_key=True),
    required("board"),
    required("name", index=True),
    required("timestamp", Utc),
    *_standing(),
)
