"""Scores, trained rankers, comparisons and reviews."""

from sqlalchemy import (
    Boolean,
    Column,
    Float,
    ForeignKey,
    ForeignKeyConstraint,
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

samples = Table(
    "samples",
    metadata,
    submission_id(primary_key=True),
    Column("method", Text, primary_key=True),  # the versions of probe set and classifier
    Column("number", Integer, primary_key=True),
    required("probe_id"),
    required("provoking", Boolean),
    required("outcome"),
    required("text"),
    Column("verdict", Document),
    Column("finish", Text),
    Column("findings", Document),
)

scoring = Table(
    "scoring", metadata, Column("name", Text, primary_key=True), required("value", Document)
)

trainings = Table(
    "trainings",
    metadata,
    Column("version", Integer, primary_key=True, autoincrement=False),
    required("timestamp", Utc),
    *map(required, ("actor", "base", "outcome", "detail")),
    required("promoted", Boolean),
    Column("checkpoint", Text),
    *(Column(name, Document) for name in ("failure", "report", "part")),
    *restart_state(),
)

# A separate table, or SQLite would rewrite the pairs with each progress update.
training_pairs = Table(
    "training_pairs",
    metadata,
    Column("version", Integer, ForeignKey("trainings.version"), primary_key=True),
    required("pairs", Document),
)

conversations = Table(
    "conversations",
    metadata,
    Column("key", Text, primary_key=True),
    required("content", Document),
)

judgings = Table(
    "judgings",
    metadata,
    Column("id", Text, primary_key=True),
    required("timestamp", Utc),
    required("developer_uid"),
    required("submissions", Document),
    required("conversations", Document),
    Column("judge_repo", Text),
    Column("rubric", Text),
    Column("turns", Integer, nullable=False, server_default="1"),
    Column("user", Text),
    Column("judge", Text),
    required("outcome"),
    required("detail"),
    Column("failure", Document),
    *restart_state(),
)

reviews = Table(
    "reviews",
    metadata,
    Column("id", Text, primary_key=True),
    required("timestamp", Utc),
    required("developer_uid"),
    Column("judging_id", Text, ForeignKey("judgings.id"), nullable=False),
    required("a"),
    required("b"),
    Column("judge", Text),
    *(required(name, Integer) for name in ("votes_per_pair", "identical_pairs", "failed_pairs")),
    Column("link", Text, unique=True),  # null once it is closed
)

review_pairs = Table(
    "review_pairs",
    metadata,
    Column("review_id", Text, ForeignKey("reviews.id"), primary_key=True),
    Column("number", Integer, primary_key=True, autoincrement=False),
    required("key"),
    required("conversation_id"),
    Column("score", Float),
    required("reply_a"),
    required("reply_b"),
    required("conversation", Document),
)

# Separate from `votes`, so that they cannot enter the arena's ratings.
review_votes = Table(
    "review_votes",
    metadata,
    Column("review_id", Text, primary_key=True),
    Column("pair", Integer, primary_key=True, autoincrement=False),
    Column("voter", Text, primary_key=True),
    required("choice"),
    required("timestamp", Utc),
    ForeignKeyConstraint(["review_id", "pair"], ["review_pairs.review_id", "review_pairs.number"]),
)

replies = Table(
    "contestant_replies",
    metadata,
    Column("contestant", Text, primary_key=True),  # a submission, or a file's logged replies
    Column("conversation", Text, primary_key=True),  # its key. Later turns are not stored.
    required("text"),
    Column("details", Document, nullable=False, server_default="{}"),
)

rulings = Table(
    "rulings",
    metadata,
    *(Column(name, Text, primary_key=True) for name in ("judge", "conversation", "a", "b")),
    required("forward"),
    required("backward"),
    Column("turn", Integer, nullable=False, server_default="1"),
    Column("forward_reason", Text),
    Column("backward_reason", Text),
    Column("both_orders", Boolean, nullable=False, server_default=false()),
)
