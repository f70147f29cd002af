"""Ledger format 12: the defects of sampled replies, and a submission's defect rates."""

import sqlalchemy as sa
from alembic import op

revision = "0012"
down_revision = "0011"


def upgrade() -> None:
    op.add_column("samples", sa.Column("finish", sa.Text()))
    op.add_column("samples", sa.Column("findings", sa.JSON()))
    op.add_column("submissions", sa.Column("defects", sa.JSON()))
