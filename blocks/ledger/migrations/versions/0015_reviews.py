"""Ledger format 15: blind reviews, their pairs and their votes."""

import sqlalchemy as sa
from alembic import op

revision = "0015"
down_revision = "0014"


def upgrade() -> None:
    op.create_table(
        "reviews",
        sa.Column("id", sa.Text(), primary_key=True),
        sa.Column("timestamp", sa.DateTime(timezone=True), nullable=False),
        sa.Column("developer_uid", sa.Text(), nullable=False),
        sa.Column("judging_id", sa.Text(), sa.ForeignKey("judgings.id"), nullable=False),
        sa.Column("a", sa.Text(), nullable=False),
        sa.Column("b", sa.Text(), nullable=False),
        sa.Column("judge", sa.Text()),
        sa.Column("votes_per_pair", sa.Integer(), nullable=False),
        sa.Column("identical_pairs", sa.Integer(), nullable=False),
        sa.Column("failed_pairs", sa.Integer(), nullable=False),
        sa.Column("link", sa.Text(), unique=True),
    )
    op.create_table(
        "review_pairs",
        sa.Column("review_id", sa.Text(), sa.ForeignKey("reviews.id"), primary_key=True),
        sa.Column("number", sa.Integer(), primary_key=True, autoincrement=False),
        sa.Column("key", sa.Text(), nullable=False),
        sa.Column("conversation_id", sa.Text(), nullable=False),
        sa.Column("score", sa.Float()),
        sa.Column("reply_a", sa.Text(), nullable=False),
        sa.Column("reply_b", sa.Text(), nullable=False),
        sa.Column("conversation", sa.JSON(none_as_null=True), nullable=False),
    )
    op.create_table(
        "review_votes",
        sa.Column("review_id", sa.Text(), primary_key=True),
        sa.Column("pair", sa.Integer(), primary_key=True, autoincrement=False),
        sa.Column("voter", sa.Text(), primary_key=True),
        sa.Column("choice", sa.Text(), nullable=False),
        sa.Column("timestamp", sa.DateTime(timezone=True), nullable=False),
        sa.ForeignKeyConstraint(
            ["review_id", "pair"], ["review_pairs.review_id", "review_pairs.number"]
        ),
    )
