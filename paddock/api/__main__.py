"""Entry point of the API process on one machine. The launcher passes it a bound socket."""

import socket
import sys

from blocks.host.secret_files import ADMIN_KEY, read_secret, write_secret
from blocks.settings import Settings
from domain.errors import Unauthenticated
from domain.submission.submission import ADMIN
from paddock.api.server import serve
from services.context import Context


def ensure_admin_key(context: Context) -> None:
    """Replace a missing or revoked admin key file. Write access to the home implies admin."""
    home = context.settings.home
    keys = context.ledger.api_keys
    if configured := context.settings.admin_key:
        keys.register(configured.get_secret_value().strip(), ADMIN)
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
