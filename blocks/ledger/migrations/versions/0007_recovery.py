"""Ledger format 7: restarts of runs, deaths of replicas, and idempotency keys."""

import sqlalchemy as sa
from alembic import op

revision = "0007"
down_revision = "0006"


def upgrade() -> None:
    op.add_column("runs", sa.Column("restarts", sa.Integer(), nullable=False, server_default="0"))
    op.add_column("runs", sa.Column("due", sa.DateTime(timezone=True)))
    op.create_table(
        "deaths",
        sa.Column("key", sa.Text(), primary_key=True),
        sa.Column("timestamp", sa.DateTime(timezone=True), primary_key=True),
    )
    op.create_table(
        "receipts",
        sa.Column("developer_uid", sa.Text(), primary_key=True),
        sa.Column("key", sa.Text(), primary_key=True),
        sa.Column("submission_id", sa.Text(), sa.ForeignKey("submissions.id"), nullable=False),
    )
    op.execute("UPDATE submissions SET hub_token = NULL WHERE status != 'pending'")
