"""Ledger format 8: the memory of slots, and imports of votes in many transactions."""

import sqlalchemy as sa
from alembic import op

revision = "0008"
down_revision = "0007"

_FAILED = "SELECT id FROM submissions WHERE status = 'failed'"


def upgrade() -> None:
    for table in ("slots", "slot_uses"):
        op.add_column(table, sa.Column("memory", sa.Float(), nullable=False, server_default="0"))
    op.add_column("votes", sa.Column("import_id", sa.Text()))
    op.add_column(
        "imports", sa.Column("cluster_prefix", sa.Text(), nullable=False, server_default="")
    )
    op.create_table(
        "unfinished_imports",
        sa.Column("id", sa.Text(), primary_key=True),
        sa.Column("discarded", sa.Boolean(), nullable=False, server_default=sa.false()),
    )

    # Failed submissions release their downloads, and `reconcile` removes those left unclaimed.
    op.execute(
        "UPDATE resources SET state = 'deleting' "
        f"WHERE key IN (SELECT key FROM claims WHERE submission_id IN ({_FAILED})) "
        f"AND key NOT IN (SELECT key FROM claims WHERE submission_id NOT IN ({_FAILED}))"
    )
    op.execute(f"DELETE FROM claims WHERE submission_id IN ({_FAILED})")
