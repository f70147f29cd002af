"""What may be shown of an API key."""

import hashlib
from datetime import datetime

from domain.values import Value


class KeyInfo(Value):
    id: str
    developer_uid: str
    admin: bool
    created: datetime
    revoked: datetime | None = None


class NewKey(KeyInfo):
    key: str  # shown this once


class SignInLink(Value):
    path: str  # on the platform's address


def digest(key: str) -> str:
    # A key is long and random, so a slow hash would add nothing.
    return hashlib.sha256(key.encode()).hexdigest()
