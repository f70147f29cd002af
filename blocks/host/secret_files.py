"""Secret files in the home folder, readable only by their owner."""

import secrets
from collections.abc import Callable
from pathlib import Path

from cryptography.fernet import Fernet
from filelock import FileLock
from pydantic import SecretStr

from blocks.host.files import write_atomically

ADMIN_KEY = "admin.key"
ENCRYPTION_KEY = "encryption.key"
PREFECT_LOGIN = "prefect.key"


def read_secret(home: Path, name: str) -> SecretStr | None:
    try:
        return SecretStr((home / name).read_text().strip())
    except FileNotFoundError:
        return None


def write_secret(home: Path, name: str, secret: str) -> SecretStr:
    write_atomically(home / name, secret, mode=0o600)
    return SecretStr(secret)


def encryption_key(home: Path) -> SecretStr:
    """The key that encrypts stored Hub tokens and endpoints' keys."""
    return _read_or_create(home, ENCRYPTION_KEY, lambda: Fernet.generate_key().decode())


def prefect_login(home: Path) -> SecretStr:
    return _read_or_create(home, PREFECT_LOGIN, lambda: f"admin:{secrets.token_urlsafe(24)}")


def _read_or_create(home: Path, name: str, make: Callable[[], str]) -> SecretStr:
    with FileLock(home / ".secrets.lock"):
        return read_secret(home, name) or write_secret(home, name, make())
