"""`paddock alias` and `paddock package`"""

from pathlib import Path
from typing import Annotated

import typer

from domain.errors import InvalidInput, NotFound
from domain.submission.alias import Alias
from domain.submission.lifecycle import Status
from paddock.cli import display
from paddock.cli.options import JsonFlag, SubmissionIdArg, connect, print_warnings
from paddock.client import Client


def alias(
    name: Annotated[
        str | None, typer.Argument(metavar="NAME", help="Such as production. Default: list all.")
    ] = None,
    submission_id: Annotated[
        str | None, typer.Argument(metavar="ID", help="The submission that NAME should stand for.")
    ] = None,
    remove: Annotated[bool, typer.Option("--remove", help="Remove the alias NAME.")] = False,
    as_json: JsonFlag = False,
) -> None:
    """Give a submission a name that works wherever its id does, or move that name to it."""
    if remove and (name is None or submission_id is not None):
        raise InvalidInput("--remove takes a name and no id.", "Run `paddock alias NAME --remove`.")
    client = connect()
    if name is None:
        _list_aliases(client, as_json)
        return
    if remove:
        result = client.remove_alias(name)
        message = f"Removed {name}, which was {result.submission_id}"
    else:
        result = _find(client, name) if submission_id is None else client.alias(name, submission_id)
        message = f"{name} is {result.submission_id}"
        if result.previous_id:
            message += f" (before: {result.previous_id})"
        if (status := client.info(result.submission_id).status) is not Status.DEPLOYED:
            display.notice(f"{result.submission_id} is {status}, so it cannot chat.", "yellow")
    if as_json:
        display.print_json(result)
    else:
        display.print_text(message)


def package(
    submission_id: SubmissionIdArg,
    folder: Annotated[Path, typer.Argument(metavar="FOLDER", help="A new or empty folder.")],
    as_json: JsonFlag = False,
) -> None:
    """Write a submission's weights, chat template and generation config, for transformers."""
    client = connect()
    with display.err.status("") as status:
        result = client.package(submission_id, folder, status.update)
    print_warnings(result.differences)
    if as_json:
        display.print_json(result)
    else:
        display.print_text(f"Wrote {result.submission_id} to {result.folder}. See its README.md.")


def _find(client: Client, name: str) -> Alias:
    for each in client.aliases():
        if each.name == name:
            return each
    raise NotFound(f"You have no alias {name!r}.", "To set it, run `paddock alias NAME ID`.")


def _list_aliases(client: Client, as_json: bool) -> None:
    aliases = client.aliases()
    if as_json:
        display.print_json(aliases)
    elif not aliases:
        display.notice("No aliases yet. Set one with `paddock alias NAME ID`.")
    else:
        rows = (
            (
                each.name,
                each.submission_id,
                each.previous_id,
                each.developer_uid,
                f"{each.timestamp.astimezone():%Y-%m-%d %H:%M}",
            )
            for each in aliases
        )
        display.print_table(("alias", "id", "before", "set by", "since"), rows)
