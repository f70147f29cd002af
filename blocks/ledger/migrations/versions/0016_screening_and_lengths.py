"""Ledger format 16: what screening and length control need of each vote."""

revision = "0016"
down_revision = "0015"


def upgrade() -> None:
    pass
