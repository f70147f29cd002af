"""The replies of the model `arena`, and which of them were kept."""

from blocks.ledger.sql.database import Database


class Keeps:
    def __init__(self, database: Database) -> None:
        self._database = database
