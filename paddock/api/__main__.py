"""The API's process, on a socket that the launcher has bound."""

import socket
import sys

from blocks.secret_files import ADMIN_KEY, read_secret, write_secret
from blocks.settings import Settings
from domain.errors import Unauthenticated
from domain.submission import ADMIN
from flows.world import World
from paddock.api.server import serve


def ensure_admin_key(world: World) -> None:
    """Whoever can write to the home is an admin, so a lost or revoked file is replaced."""
    home, keys = world.settings.home, world.ledger.api_keys
    if given := world.settings.admin_key:
        keys.adopt(given.get_secret_value().strip(), ADMIN)
    stored = read_secret(home, ADMIN_KEY)
    try:
        keys.authenticate(stored.get_secret_value() if stored else "")
    except Unauthenticated:
        write_secret(home, ADMIN_KEY, keys.create(ADMIN).key)


def main() -> None:
    world = World.configured(Settings.load())
    world.ledger.migrate()
    ensure_admin_key(world)
    serve(world, socket.socket(fileno=int(sys.argv[1])))


if __name__ == "__main__":
    main()
