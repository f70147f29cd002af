"""Shared resources, locks and GPU slots."""

from sqlalchemy import (
    Boolean,
    Column,
    Float,
    ForeignKey,
    Integer,
    Table,
    Text,
)

from blocks.ledger.sql.schema.columns import Document, Utc, metadata, required, submission_id

deaths = Table(
    "deaths",
    metadata,
    Column("key", Text, primary_key=True),
    Column("timestamp", Utc, primary_key=True),
)

resources = Table(
    "resources",
    metadata,
    Column("key", Text, primary_key=True),
    required("state"),
    required("build"),  # an id that changes whenever the resource must be rebuilt
    Column("released_by", Text),  # the submission whose teardown deletes it
    Column("result", Document),
    Column("failure", Document),
)

claims = Table(
    "claims",
    metadata,
    submission_id(primary_key=True),
    Column("key", Text, ForeignKey("resources.key"), primary_key=True, index=True),
)

tickets = Table(
    "tickets",
    metadata,
    Column("id", Text, primary_key=True),
    required("lock", index=True),
    required("purpose"),
    required("priority", Integer),
    required("taken", Utc),
    required("expires", Utc),
    required("granted", Boolean),
)

slots = Table(
    "slots",
    metadata,
    Column("name", Text, primary_key=True),
    required("gpu_class"),
    required("number", Integer),
    required("purpose"),
    required("occupant"),
    required("since", Utc),
    required("last_used", Utc),
    required("protected_until", Utc),
    Column("memory", Float, nullable=False, server_default="0"),  # bytes
)

slot_uses = Table(
    "slot_uses",
    metadata,
    Column("id", Text, primary_key=True),
    Column("name", Text, primary_key=True),
    required("gpu_class"),
    required("purpose"),
    required("since", Utc),
    required("expires", Utc),
    required("granted", Boolean),  # false while it waits
    Column("victim", Text),
    Column("memory", Float, nullable=False, server_default="0"),
)
