"""The secrets in a home, which only their owner can read."""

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
    """The key to stored Hub tokens."""
    return _made_on_first_use(home, ENCRYPTION_KEY, lambda: Fernet.generate_key().decode())


def prefect_login(home: Path) -> SecretStr:
    return _made_on_first_use(home, PREFECT_LOGIN, lambda: f"admin:{secrets.token_urlsafe(24)}")


def _made_on_first_use(home: Path, name: str, make: Callable[[], str]) -> SecretStr:
    with FileLock(home / ".secrets.lock"):
        return read_secret(home, name) or write_secret(home, name, make())
