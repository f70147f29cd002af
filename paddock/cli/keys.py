"""`paddock keys`"""

from typing import Annotated
from urllib.parse import quote

import typer

from domain.keys import KeyInfo, NewKey
from paddock.cli import display
from paddock.cli.options import Json, connect

app = typer.Typer(help="Manage the API's keys (admins only).", no_args_is_help=True)


@app.command()
def create(
    developer: Annotated[str, typer.Argument(help="Whose key it is.")],
    admin: Annotated[bool, typer.Option("--admin", help="May touch everything.")] = False,
    as_json: Json = False,
) -> None:
    """Make a key. It is shown this once."""
    new = NewKey(**connect().call("POST", "/keys", {"developer_uid": developer, "admin": admin}))
    display.print_json(new) if as_json else print(new.key)


@app.command("list")
def list_(as_json: Json = False) -> None:
    """List the keys, without their secrets."""
    _show([KeyInfo(**row) for row in connect().call("GET", "/keys")], as_json)


@app.command()
def revoke(key_id: Annotated[str, typer.Argument(metavar="ID")], as_json: Json = False) -> None:
    """Make a key useless. Its developer's submissions stay."""
    # Given a whole key, send only the id in it, so that the secret reaches no URL or message.
    key_id = key_id.removeprefix("pk_").partition("_")[0]
    _show([KeyInfo(**connect().call("POST", f"/keys/{quote(key_id, safe='')}/revoke"))], as_json)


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
                key.revoked and key.revoked.date(),
            )
            for key in keys
        ),
    )
