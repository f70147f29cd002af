"""Ledger format 18: the replies of the model `arena`."""

revision = "0018"
down_revision = "0017"


def upgrade() -> None:
    pass
