"""`paddock keys`"""

from typing import Annotated
from urllib.parse import quote

import typer

from domain.keys import KeyInfo, NewKey
from paddock.cli import display
from paddock.cli.options import JsonFlag, connect

app = typer.Typer(help="Manage API keys (admins only).", no_args_is_help=True)


@app.command()
def create(
    developer: Annotated[str, typer.Argument(help="The name of the developer who gets the key.")],
    admin: Annotated[bool, typer.Option("--admin", help="Give the key admin rights.")] = False,
    as_json: JsonFlag = False,
) -> None:
    """Create a key. It is shown only once."""
    new = NewKey(**connect().call("POST", "/keys", {"developer_uid": developer, "admin": admin}))
    if as_json:
        display.print_json(new)
    else:
        print(new.key)


@app.command("list")
def list_(as_json: JsonFlag = False) -> None:
    """List the keys, without their secrets."""
    _show([KeyInfo(**row) for row in connect().call("GET", "/keys")], as_json)


@app.command()
def revoke(
    key_id: Annotated[
        str, typer.Argument(metavar="ID", help="A key id, as shown by `paddock keys list`.")
    ],
    as_json: JsonFlag = False,
) -> None:
    """Revoke a key. The developer's submissions are kept."""
    # If given a full key, send only its id, to keep the secret out of URLs and messages.
    key_id = key_id.removeprefix("pk_").partition("_")[0]
    revoked = KeyInfo(**connect().call("POST", f"/keys/{quote(key_id, safe='')}/revoke"))
    _show([revoked], as_json)


def _show(keys: list[KeyInfo], as_json: bool) -> None:
    if as_json:
        display.print_json(keys)
        return
    display.print_table(
        ("id", "developer", "role", "created", "revoked"),
        (
            (
                key.id,
                key.developer_uid,
                "admin" if key.admin else "developer",
                key.created.date(),
                key.revoked.date() if key.revoked else None,
            )
            for key in keys
        ),
    )
