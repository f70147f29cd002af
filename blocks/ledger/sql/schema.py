"""The ledger's tables. A change here needs a migration: a test compares the two."""

from datetime import UTC, datetime
from typing import Any

from sqlalchemy import (
    JSON,
    Boolean,
    Column,
    DateTime,
    Dialect,
    Float,
    ForeignKey,
    ForeignKeyConstraint,
    Index,
    Integer,
    MetaData,
    Table,
    Text,
    TypeDecorator,
    false,
)


class Utc(TypeDecorator[datetime]):
    """Always UTC: SQLite drops the time zone, and PostgreSQL returns that of its session."""

    impl = DateTime(timezone=True)
    cache_ok = True

    def process_result_value(self, value: datetime | None, dialect: Dialect) -> datetime | None:
        return value and (value.astimezone(UTC) if value.tzinfo else value.replace(tzinfo=UTC))


def _required(name: str, kind: Any = Text, index: bool = False) -> Column[Any]:
    return Column(name, kind, nullable=False, index=index)


def _submission(primary_key: bool = False) -> Column[str]:
    return Column(
        "submission_id",
        Text,
        ForeignKey("submissions.id"),
        nullable=False,
        primary_key=primary_key,
        index=not primary_key,
    )


def _restart_state() -> list[Column[Any]]:
    """With `outcome` and `failure`, the columns that `blocks.ledger.runs.RunState` needs."""
    return [
        Column("prefect_run_id", Text),
        Column("restarts", Integer, nullable=False, server_default="0"),
        Column("due", Utc),
    ]


metadata = MetaData()
Document = JSON(none_as_null=True)

submissions = Table(
    "submissions",
    metadata,
    Column("id", Text, primary_key=True),
    _required("slug", index=True),
    _required("version", Integer),
    _required("developer_uid", index=True),
    _required("admin", Boolean),
    _required("timestamp", Utc),
    _required("spec", Document),
    _required("status"),
    _required("attempt", Integer),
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
    _required("timestamp", Utc),
    *map(_required, ("developer_uid", "status", "words")),
    *(Column(name, Float) for name in ("parameters", "throughput", "friendly")),
    Column("method", Text),  # of `friendly`
)

aliases = Table(
    "aliases",
    metadata,
    Column("name", Text, primary_key=True),
    _submission(),
    _required("developer_uid"),
    _required("admin", Boolean),
    _required("timestamp", Utc),
    Column("previous_id", Text),
)

transitions = Table(
    "transitions",
    metadata,
    Column("id", Integer, primary_key=True),
    _submission(),
    _required("status"),
    _required("timestamp", Utc),
    _required("actor"),
    _required("reason"),
)

log_lines = Table(
    "log_lines",
    metadata,
    Column("id", Integer, primary_key=True),
    _submission(),
    _required("timestamp", Utc),
    _required("level"),
    _required("entry"),
)

runs = Table(
    "runs",
    metadata,
    _submission(primary_key=True),
    Column("flow", Text, primary_key=True),
    _required("outcome"),
    Column("failure", Document),
    *_restart_state(),
)

receipts = Table(
    "receipts",
    metadata,
    Column("developer_uid", Text, primary_key=True),
    Column("key", Text, primary_key=True),  # an Idempotency-Key
    Column("submission_id", Text, ForeignKey("submissions.id"), nullable=False),
)

deaths = Table(
    "deaths",
    metadata,
    Column("key", Text, primary_key=True),
    Column("timestamp", Utc, primary_key=True),
)

stages = Table(
    "stages",
    metadata,
    Column("id", Integer, primary_key=True),
    _submission(),
    _required("visit", index=True),  # the stage's id; shared work has a row for each claimant
    _required("flow"),
    _required("name"),
    _required("outcome"),
    _required("started", Utc),
    Column("seconds", Float),
    _required("detail"),
)

resources = Table(
    "resources",
    metadata,
    Column("key", Text, primary_key=True),
    _required("state"),
    _required("build"),  # an id that changes whenever the resource must be rebuilt
    Column("released_by", Text),  # the submission whose teardown deletes it
    Column("result", Document),
    Column("failure", Document),
)

claims = Table(
    "claims",
    metadata,
    _submission(primary_key=True),
    Column("key", Text, ForeignKey("resources.key"), primary_key=True, index=True),
)

tickets = Table(
    "tickets",
    metadata,
    Column("id", Text, primary_key=True),
    _required("lock", index=True),
    _required("purpose"),
    _required("priority", Integer),
    _required("taken", Utc),
    _required("expires", Utc),
    _required("granted", Boolean),
)

samples = Table(
    "samples",
    metadata,
    _submission(primary_key=True),
    Column("method", Text, primary_key=True),  # the versions of probe set and classifier
    Column("number", Integer, primary_key=True),
    _required("probe_id"),
    _required("provoking", Boolean),
    _required("outcome"),
    _required("text"),
    Column("verdict", Document),
    Column("finish", Text),
    Column("findings", Document),
)

scoring = Table(
    "scoring", metadata, Column("name", Text, primary_key=True), _required("value", Document)
)

trainings = Table(
    "trainings",
    metadata,
    Column("version", Integer, primary_key=True, autoincrement=False),
    _required("timestamp", Utc),
    *map(_required, ("actor", "base", "outcome", "detail")),
    _required("promoted", Boolean),
    Column("checkpoint", Text),
    *(Column(name, Document) for name in ("failure", "report", "part")),
    *_restart_state(),
)

# A separate table, or SQLite would rewrite the pairs with each progress update.
training_pairs = Table(
    "training_pairs",
    metadata,
    Column("version", Integer, ForeignKey("trainings.version"), primary_key=True),
    _required("pairs", Document),
)

keys = Table(
    "keys",
    metadata,
    Column("id", Text, primary_key=True),
    Column("digest", Text, nullable=False, unique=True),
    _required("developer_uid"),
    _required("admin", Boolean),
    _required("created", Utc),
    Column("revoked", Utc),
)

sessions = Table(
    "sessions",
    metadata,
    Column("digest", Text, primary_key=True),
    Column("key_id", Text, ForeignKey("keys.id", ondelete="CASCADE"), nullable=False),
    _required("is_link", Boolean),
    _required("expires", Utc),
)

slots = Table(
    "slots",
    metadata,
    Column("name", Text, primary_key=True),
    _required("gpu_class"),
    _required("number", Integer),
    _required("purpose"),
    _required("occupant"),
    _required("since", Utc),
    _required("last_used", Utc),
    _required("protected_until", Utc),
    Column("memory", Float, nullable=False, server_default="0"),  # bytes
)

slot_uses = Table(
    "slot_uses",
    metadata,
    Column("id", Text, primary_key=True),
    Column("name", Text, primary_key=True),
    _required("gpu_class"),
    _required("purpose"),
    _required("since", Utc),
    _required("expires", Utc),
    _required("granted", Boolean),  # false while it waits
    Column("victim", Text),
    Column("memory", Float, nullable=False, server_default="0"),
)

battles = Table(
    "battles",
    metadata,
    Column("id", Text, primary_key=True),
    _required("timestamp", Utc),
    *map(_required, ("developer_uid", "voter", "conversation_id", "a", "b", "reply_a", "reply_b")),
    _required("conversation", Document),
    Column("truncated_a", Document, nullable=False, server_default="{}"),
    Column("truncated_b", Document, nullable=False, server_default="{}"),
)

# Separate from the battles' texts, so that a million votes are quick to read.
votes = Table(
    "votes",
    metadata,
    Column("id", Integer, primary_key=True),
    Column("battle_id", Text, ForeignKey("battles.id"), unique=True),  # null if imported
    _required("timestamp", Utc),
    *map(_required, ("a", "b", "label", "voter")),
    Column("conversation", Text),
    Column("developer_uid", Text),
    Column("import_id", Text),
    Index("ix_votes_a", "a", "b", "label"),
    Index("ix_votes_b", "b", "a", "label"),
)

feedback = Table(
    "feedback",
    metadata,
    Column("id", Integer, primary_key=True),
    _submission(),
    _required("timestamp", Utc),
    _required("voter"),
    _required("chat"),  # the conversation's key
    _required("conversation", Document),
    _required("thumbs_up", Boolean),
    Column("text", Text),
)

imports = Table(
    "imports",
    metadata,
    Column("fingerprint", Text, primary_key=True),
    _required("timestamp", Utc),
    Column("cluster_prefix", Text, nullable=False, server_default=""),  # kept as the file grows
)

# The votes of an import do not count while it has a row here.
unfinished_imports = Table(
    "unfinished_imports",
    metadata,
    Column("id", Text, primary_key=True),
    Column("discarded", Boolean, nullable=False, server_default=false()),
)

boards = Table(
    "boards",
    metadata,
    Column("board", Text, primary_key=True),
    _required("timestamp", Utc),
    _required("votes", Integer),
    _required("groups", Integer),
)


def _standing() -> list[Column[Any]]:
    return [
        *(_required(name, Float) for name in ("rating", "low", "high", "doubt", "wins")),
        _required("battles", Integer),
        _required("group", Integer),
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
    _required("board"),
    _required("name", index=True),
    _required("timestamp", Utc),
    *_standing(),
)

conversations = Table(
    "conversations",
    metadata,
    Column("key", Text, primary_key=True),
    _required("content", Document),
)

judgings = Table(
    "judgings",
    metadata,
    Column("id", Text, primary_key=True),
    _required("timestamp", Utc),
    _required("developer_uid"),
    _required("submissions", Document),
    _required("conversations", Document),
    Column("judge_repo", Text),
    Column("rubric", Text),
    Column("turns", Integer, nullable=False, server_default="1"),
    Column("user", Text),
    Column("judge", Text),
    _required("outcome"),
    _required("detail"),
    Column("failure", Document),
    *_restart_state(),
)

reviews = Table(
    "reviews",
    metadata,
    Column("id", Text, primary_key=True),
    _required("timestamp", Utc),
    _required("developer_uid"),
    Column("judging_id", Text, ForeignKey("judgings.id"), nullable=False),
    _required("a"),
    _required("b"),
    Column("judge", Text),
    *(_required(name, Integer) for name in ("votes_per_pair", "identical_pairs", "failed_pairs")),
    Column("link", Text, unique=True),  # null once it is closed
)

review_pairs = Table(
    "review_pairs",
    metadata,
    Column("review_id", Text, ForeignKey("reviews.id"), primary_key=True),
    Column("number", Integer, primary_key=True, autoincrement=False),
    _required("key"),
    _required("conversation_id"),
    Column("score", Float),
    _required("reply_a"),
    _required("reply_b"),
    _required("conversation", Document),
)

# Separate from `votes`, so that they cannot enter the arena's ratings.
review_votes = Table(
    "review_votes",
    metadata,
    Column("review_id", Text, primary_key=True),
    Column("pair", Integer, primary_key=True, autoincrement=False),
    Column("voter", Text, primary_key=True),
    _required("choice"),
    _required("timestamp", Utc),
    ForeignKeyConstraint(["review_id", "pair"], ["review_pairs.review_id", "review_pairs.number"]),
)

replies = Table(
    "contestant_replies",
    metadata,
    Column("contestant", Text, primary_key=True),  # a submission, or a file's logged replies
    Column("conversation", Text, primary_key=True),  # its key. Later turns are not stored.
    _required("text"),
    Column("details", Document, nullable=False, server_default="{}"),
)

rulings = Table(
    "rulings",
    metadata,
    *(Column(name, Text, primary_key=True) for name in ("judge", "conversation", "a", "b")),
    _required("forward"),
    _required("backward"),
    Column("turn", Integer, nullable=False, server_default="1"),
    Column("forward_reason", Text),
    Column("backward_reason", Text),
    Column("both_orders", Boolean, nullable=False, server_default=false()),
)
