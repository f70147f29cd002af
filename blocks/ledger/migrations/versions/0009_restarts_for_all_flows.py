"""Ledger format 9: judge runs and trainings record their restarts, as submissions' runs do."""

import sqlalchemy as sa
from alembic import op

revision = "0009"
down_revision = "0008"


def upgrade() -> None:
    for table in ("judgings", "trainings"):
        op.add_column(table, sa.Column("prefect_run_id", sa.Text()))
        op.add_column(
            table, sa.Column("restarts", sa.Integer(), nullable=False, server_default="0")
        )
        op.add_column(table, sa.Column("due", sa.DateTime(timezone=True)))
        # Without its Prefect run's id, a running one could not be found dead.
        op.execute(f"UPDATE {table} SET outcome = 'queued' WHERE outcome = 'running'")
