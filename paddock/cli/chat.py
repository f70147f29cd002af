"""`paddock chat`"""

import sys
from collections.abc import Iterator
from typing import Annotated

import typer

from domain.chat.conversation import ChatRequest
from paddock.cli import display
from paddock.cli.options import Id, Json, connect


def chat(
    submission_id: Id,
    message: Annotated[
        str | None, typer.Argument(metavar="MESSAGE", help="Send only this, and leave.")
    ] = None,
    bot_name: Annotated[str, typer.Option(help="The character's name.")] = "Bot",
    memory: Annotated[str, typer.Option(help="The character's persona.")] = "A friendly companion.",
    prompt: Annotated[str, typer.Option(help="The scene.")] = "",
    seed: Annotated[int | None, typer.Option(help="Makes replies repeatable.")] = None,
    as_json: Json = False,
) -> None:
    """Chat with a deployed submission. Ctrl-D leaves. With --json, one object a reply."""
    client = connect()
    client.info(submission_id)  # A wrong id should not wait until the user has typed.
    fields = {"bot_name": bot_name, "memory": memory, "prompt": prompt, "seed": seed}
    request = ChatRequest.parse(fields)
    for said in _typed() if message is None else [message]:
        request = request.followed_by("user", said)
        with display.err.status("") as status:
            reply = client.chat(
                submission_id, request, lambda why: status.update(display.plain(why))
            )
        request = request.followed_by(bot_name, reply.model_output)
        if as_json:
            display.print_json(reply, indent=None)
        else:
            display.out.print(display.plain(f"{bot_name}: {reply.model_output}"), soft_wrap=True)


def _typed() -> Iterator[str]:
    while True:
        if sys.stdin.isatty():
            display.err.print("You: ", style="bold", end="")
        if not (line := sys.stdin.readline()):
            return
        if line.strip():
            yield line.strip()
