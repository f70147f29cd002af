"""Ledger format 10: a battle records what was left out of each side's prompt."""

import sqlalchemy as sa
from alembic import op

revision = "0010"
down_revision = "0009"


def upgrade() -> None:
    for name in ("truncated_a", "truncated_b"):
        op.add_column("battles", sa.Column(name, sa.JSON(), nullable=False, server_default="{}"))
