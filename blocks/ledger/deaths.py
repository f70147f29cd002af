"""When each replica last died."""

from datetime import datetime, timedelta

from sqlalchemy import select

from blocks.ledger.database import Database, now
from blocks.ledger.schema import deaths

REMEMBERED = timedelta(hours=1)


class Deaths:
    def __init__(self, database: Database) -> None:
        self._database = database

    def record(self, key: str) -> None:
        with self._database.write() as db:
            db.execute(deaths.delete().where(deaths.c.timestamp < now() - REMEMBERED))
            db.execute(deaths.insert().values(key=key, timestamp=now()))

    def recent(self, key: str) -> list[datetime]:
        """Oldest first."""
        query = select(deaths.c.timestamp).filter_by(key=key).order_by(deaths.c.timestamp)
        with self._database.read() as db:
            return list(db.scalars(query.where(deaths.c.timestamp >= now() - REMEMBERED)))

    def forget(self, key: str) -> None:
        with self._database.write() as db:
            db.execute(deaths.delete().filter_by(key=key))
