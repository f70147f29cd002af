"""Voters whom an admin has voided, and what screening found."""

from blocks.ledger.sql.database import Database


class Voters:
    def __init__(self, database: Database) -> None:
        self._database = database
