"""The API's process, on a socket that the launcher has bound."""

import socket
import sys

from blocks.host.secret_files import ADMIN_KEY, read_secret, write_secret
from blocks.settings import Settings
from domain.errors import Unauthenticated
from domain.submission.submission import ADMIN
from paddock.api.server import serve
from services.context import Context


def ensure_admin_key(context: Context) -> None:
    """Whoever can write to the home is an admin, so a lost or revoked file is replaced."""
    home, keys = context.settings.home, context.ledger.api_keys
    if given := context.settings.admin_key:
        keys.register(given.get_secret_value().strip(), ADMIN)
    stored = read_secret(home, ADMIN_KEY)
    try:
        keys.authenticate(stored.get_secret_value() if stored else "")
    except Unauthenticated:
        write_secret(home, ADMIN_KEY, keys.create(ADMIN).key)


def main() -> None:
    context = Context.configured(Settings.load())
    context.ledger.migrate()
    ensure_admin_key(context)
    serve(context, socket.socket(fileno=int(sys.argv[1])))


if __name__ == "__main__":
    main()
