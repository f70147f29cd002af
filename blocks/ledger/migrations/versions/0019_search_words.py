"""Ledger format 19: the words to search include the developer, and have no accents."""

import sqlalchemy as sa
from alembic import op

from domain.submission.search import folded

revision = "0019"
down_revision = "0018"


def upgrade() -> None:
    db = op.get_bind()
    listings = sa.table("listings", sa.column("id"), sa.column("words"), sa.column("developer_uid"))
    for row in db.execute(sa.select(listings)).all():
        words = folded(f"{row.words} {row.developer_uid}")
        db.execute(listings.update().where(listings.c.id == row.id).values(words=words))
