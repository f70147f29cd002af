"""The link at which people vote."""

import secrets
from ipaddress import ip_address
from urllib.parse import urlsplit

VOTING_PATH = "/review/{token}"
_LOCAL_WARNING = (
    "This address works only on this machine. For colleagues, start the platform with "
    "`PADDOCK_HOST=0.0.0.0`, and put the machine's name in the link."
)


def new_link() -> str:
    # Hex, because chat apps cut a trailing - or _ off a link.
    return VOTING_PATH.format(token=secrets.token_hex(16))


def address_warning(url: str) -> str | None:
    """Warn of a link that nobody else can open."""
    host = urlsplit(url).hostname or ""
    try:
        address = ip_address(host)
    except ValueError:
        return _LOCAL_WARNING if host == "localhost" else None
    return _LOCAL_WARNING if address.is_loopback or address.is_unspecified else None
