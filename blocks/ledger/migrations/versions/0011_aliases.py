"""Ledger format 11: aliases of submissions."""

import sqlalchemy as sa
from alembic import op

revision = "0011"
down_revision = "0010"


def upgrade() -> None:
    op.create_table(
        "aliases",
        sa.Column("name", sa.Text(), primary_key=True),
        sa.Column(
            "submission_id", sa.Text(), sa.ForeignKey("submissions.id"), nullable=False, index=True
        ),
        sa.Column("developer_uid", sa.Text(), nullable=False),
        sa.Column("admin", sa.Boolean(), nullable=False),
        sa.Column("timestamp", sa.DateTime(timezone=True), nullable=False),
        sa.Column("previous_id", sa.Text()),
    )
