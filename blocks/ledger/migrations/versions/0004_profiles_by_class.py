"""Ledger format 4: profiles on GPU classes other than a submission's own."""

import sqlalchemy as sa
from alembic import op

revision = "0004"
down_revision = "0003"


def upgrade() -> None:
    op.add_column("submissions", sa.Column("other_profiles", sa.JSON(none_as_null=True)))
