"""Ledger format 14: any contestant's replies with their details, and a judge's reasons."""

import sqlalchemy as sa
from alembic import op

revision = "0014"
down_revision = "0013"


def upgrade() -> None:
    op.create_table(
        "contestant_replies",
        sa.Column("contestant", sa.Text(), primary_key=True),
        sa.Column("conversation", sa.Text(), primary_key=True),
        sa.Column("text", sa.Text(), nullable=False),
        sa.Column("details", sa.JSON(), nullable=False, server_default="{}"),
    )
    op.execute(
        "INSERT INTO contestant_replies (contestant, conversation, text) "
        "SELECT submission_id, conversation, text FROM replies"
    )
    op.drop_table("replies")

    op.add_column("judgings", sa.Column("rubric", sa.Text()))
    op.add_column("judgings", sa.Column("turns", sa.Integer(), nullable=False, server_default="1"))
    op.add_column("judgings", sa.Column("user", sa.Text()))

    op.add_column("rulings", sa.Column("turn", sa.Integer(), nullable=False, server_default="1"))
    op.add_column("rulings", sa.Column("forward_reason", sa.Text()))
    op.add_column("rulings", sa.Column("backward_reason", sa.Text()))
    op.add_column(
        "rulings", sa.Column("both_orders", sa.Boolean(), nullable=False, server_default=sa.false())
    )
    # Only a chat model's name ends with the version of its prompt.
    op.execute("UPDATE rulings SET both_orders = TRUE WHERE judge LIKE '% (prompt 1)'")
