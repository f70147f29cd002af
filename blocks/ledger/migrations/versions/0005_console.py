"""Ledger format 5: sessions, thumbs, and what keeps the console's pages quick."""

from typing import Any

import sqlalchemy as sa
from alembic import op

revision = "0005"
down_revision = "0004"


def upgrade() -> None:
    op.create_table(
        "sessions",
        sa.Column("digest", sa.Text(), primary_key=True),
        sa.Column(
            "key_id", sa.Text(), sa.ForeignKey("keys.id", ondelete="CASCADE"), nullable=False
        ),
        sa.Column("is_link", sa.Boolean(), nullable=False),
        sa.Column("expires", sa.DateTime(timezone=True), nullable=False),
    )
    op.create_table(
        "feedback",
        sa.Column("id", sa.Integer(), primary_key=True),
        sa.Column(
            "submission_id", sa.Text(), sa.ForeignKey("submissions.id"), nullable=False, index=True
        ),
        sa.Column("timestamp", sa.DateTime(timezone=True), nullable=False),
        sa.Column("voter", sa.Text(), nullable=False),
        sa.Column("chat", sa.Text(), nullable=False),
        sa.Column("conversation", sa.JSON(none_as_null=True), nullable=False),
        sa.Column("thumbs_up", sa.Boolean(), nullable=False),
        sa.Column("text", sa.Text()),
    )
    op.create_index("ix_votes_a", "votes", ["a", "b", "label"])
    op.create_index("ix_votes_b", "votes", ["b", "a", "label"])
    _list_submissions()


def _list_submissions() -> None:
    copied: list[sa.Column[Any]] = [
        sa.Column("timestamp", sa.DateTime(timezone=True), nullable=False),
        sa.Column("developer_uid", sa.Text(), nullable=False),
        sa.Column("status", sa.Text(), nullable=False),
    ]
    listings = op.create_table(
        "listings",
        sa.Column("id", sa.Text(), sa.ForeignKey("submissions.id"), primary_key=True),
        *copied,
        sa.Column("words", sa.Text(), nullable=False),
        sa.Column("parameters", sa.Float()),
        sa.Column("throughput", sa.Float()),
        sa.Column("friendly", sa.Float()),
    )
    documents = (sa.column(name, sa.JSON()) for name in ("spec", "plan", "profile", "score"))
    plain = [sa.column("id"), *(sa.column(each.name, each.type) for each in copied)]
    db = op.get_bind()
    for row in db.execute(sa.select(sa.table("submissions", *plain, *documents))).mappings().all():
        names = (row["id"], row["spec"].get("model_name"), row["spec"].get("model_repo"))
        levels = (row["profile"] or {}).get("levels", ())
        derived = {
            "words": " ".join(filter(None, names)).lower(),
            "parameters": (row["plan"] or {})
            .get("model", {})
            .get("facts", {})
            .get("num_parameters"),
            "throughput": max((level["throughput"] for level in levels), default=None),
            "friendly": ((row["score"] or {}).get("overall") or {}).get("score"),
        }
        db.execute(listings.insert(), {each.name: row[each.name] for each in plain} | derived)
