"""Ledger format 18: the replies of the model `arena`, and their keep rates."""

import sqlalchemy as sa
from alembic import op

revision = "0018"
down_revision = "0017"


def upgrade() -> None:
    op.create_table(
        "arena_turns",
        sa.Column("id", sa.Text(), primary_key=True),
        sa.Column("timestamp", sa.DateTime(timezone=True), nullable=False),
        sa.Column("developer_uid", sa.Text(), nullable=False),
        sa.Column("voter", sa.Text(), nullable=False),
        sa.Column("conversation_id", sa.Text(), nullable=False),
        sa.Column("context", sa.Text(), nullable=False),
        sa.Column("signature", sa.JSON(none_as_null=True), nullable=False),
        sa.Column("decided", sa.DateTime(timezone=True), index=True),
        sa.Column("conversation", sa.JSON(none_as_null=True)),
    )
    op.create_index("ix_arena_turns_context", "arena_turns", ["context", "timestamp"])
    turn = sa.ForeignKey("arena_turns.id", ondelete="CASCADE")
    op.create_table(
        "arena_offers",
        sa.Column("turn_id", sa.Text(), turn, primary_key=True),
        sa.Column("position", sa.Integer(), primary_key=True, autoincrement=False),
        sa.Column("choice", sa.Integer(), nullable=False),
        sa.Column("submission_id", sa.Text(), nullable=False),
        sa.Column("pool", sa.Text(), nullable=False),
        sa.Column("fingerprint", sa.Text(), nullable=False, index=True),
        sa.Column("outcome", sa.Text()),
        sa.Column("stopped", sa.Boolean(), nullable=False),
        sa.Column("edited", sa.Boolean(), nullable=False),
        sa.Column("text", sa.Text(), nullable=False),
    )
    op.create_table(
        "keep_rates",
        sa.Column("timestamp", sa.DateTime(timezone=True), primary_key=True),
        sa.Column("board", sa.JSON(none_as_null=True), nullable=False),
    )
