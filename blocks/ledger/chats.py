"""The console's conversations."""

from blocks.ledger.sql.database import Database


class Chats:
    def __init__(self, database: Database) -> None:
        self._database = database
