"""The ledger's tables. A change here needs a migration: a test compares the two."""

from blocks.ledger.sql.schema import arena, auth, chats, evaluation, keeps, resources, submissions
from blocks.ledger.sql.schema.columns import metadata

__all__ = ["arena", "auth", "chats", "evaluation", "keeps", "metadata", "resources", "submissions"]
