"""API key metadata, and the hash under which a key is stored."""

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
    key: str  # shown only once, on creation


class SignInLink(Value):
    path: str  # relative to the platform's URL


def digest(key: str) -> str:
    # A key is long and random, so a slow hash would add nothing.
    return hashlib.sha256(key.encode()).hexdigest()
