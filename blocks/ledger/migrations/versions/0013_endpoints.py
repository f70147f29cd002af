"""Ledger format 13: a submission can be an endpoint."""

import sqlalchemy as sa
from alembic import op

revision = "0013"
down_revision = "0012"


def upgrade() -> None:
    op.add_column("submissions", sa.Column("endpoint_address", sa.Text()))
    op.add_column("submissions", sa.Column("endpoint_profile", sa.JSON()))
