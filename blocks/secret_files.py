"""The secrets in a home, which only their owner can read."""

from pathlib import Path

from cryptography.fernet import Fernet
from filelock import FileLock
from pydantic import SecretStr

from blocks.files import write_whole

ADMIN_KEY = "admin.key"
ENCRYPTION_KEY = "encryption.key"


def read_secret(home: Path, name: str) -> SecretStr | None:
    try:
        return SecretStr((home / name).read_text().strip())
    except FileNotFoundError:
        return None


def write_secret(home: Path, name: str, secret: str) -> SecretStr:
    write_whole(home / name, secret, mode=0o600)
    return SecretStr(secret)


def encryption_key(home: Path) -> SecretStr:
    """The key to stored Hub tokens, made on first use."""
    with FileLock(home / ".secrets.lock"):
        existing = read_secret(home, ENCRYPTION_KEY)
        return existing or write_secret(home, ENCRYPTION_KEY, Fernet.generate_key().decode())
