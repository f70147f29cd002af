"""Submissions, and the runs that work on them."""

from sqlalchemy import (
    Boolean,
    Column,
    Float,
    ForeignKey,
    Integer,
    Table,
    Text,
    false,
)

from blocks.ledger.sql.schema.columns import (
    Document,
    Utc,
    metadata,
    required,
    restart_state,
    submission_id,
)

submissions = Table(
    "submissions",
    metadata,
    Column("id", Text, primary_key=True),
    required("slug", index=True),
    required("version", Integer),
    required("developer_uid", index=True),
    required("admin", Boolean),
    required("timestamp", Utc),
    required("spec", Document),
    required("status"),
    required("attempt", Integer),
    Column("hub_token", Text),  # encrypted
    Column("revision", Text),
    *(Column(name, Document) for name in ("plan", "fidelity", "stress_check", "profile", "score")),
    Column("failure", Document),
    Column("pinned", Boolean, nullable=False, server_default=false()),
    Column("retirement", Document),
    Column("other_profiles", Document),
    Column("defects", Document),
    Column("endpoint_address", Text),  # its URL and key, encrypted
    Column("endpoint_profile", Document),
)

# What the leaderboard filters and sorts by. Scanning `submissions` would read all their JSON.
listings = Table(
    "listings",
    metadata,
    Column("id", Text, ForeignKey("submissions.id"), primary_key=True),
    required("timestamp", Utc),
    *map(required, ("developer_uid", "status", "words")),
    *(Column(name, Float) for name in ("parameters", "throughput", "friendly")),
    Column("method", Text),  # of `friendly`
)

aliases = Table(
    "aliases",
    metadata,
    Column("name", Text, primary_key=True),
    submission_id(),
    required("developer_uid"),
    required("admin", Boolean),
    required("timestamp", Utc),
    Column("previous_id", Text),
)

transitions = Table(
    "transitions",
    metadata,
    Column("id", Integer, primary_key=True),
    submission_id(),
    required("status"),
    required("timestamp", Utc),
    required("actor"),
    required("reason"),
)

log_lines = Table(
    "log_lines",
    metadata,
    Column("id", Integer, primary_key=True),
    submission_id(),
    required("timestamp", Utc),
    required("level"),
    required("entry"),
)

runs = Table(
    "runs",
    metadata,
    submission_id(primary_key=True),
    Column("flow", Text, primary_key=True),
    required("outcome"),
    Column("failure", Document),
    *restart_state(),
)

receipts = Table(
    "receipts",
    metadata,
    Column("developer_uid", Text, primary_key=True),
    Column("key", Text, primary_key=True),  # an Idempotency-Key
    Column("submission_id", Text, ForeignKey("submissions.id"), nullable=False),
)

stages = Table(
    "stages",
    metadata,
    Column("id", Integer, primary_key=True),
    submission_id(),
    required("visit", index=True),  # the stage's id; shared work has a row for each claimant
    required("flow"),
    required("name"),
    required("outcome"),
    required("started", Utc),
    Column("seconds", Float),
    required("detail"),
)
