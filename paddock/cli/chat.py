"""`paddock chat`"""

import sys
from collections.abc import Iterator
from typing import Annotated

import typer

from domain.chat.conversation import ChatRequest
from paddock.cli import display
from paddock.cli.options import JsonFlag, SubmissionIdArg, connect


def chat(
    submission_id: SubmissionIdArg,
    message: Annotated[
        str | None, typer.Argument(metavar="MESSAGE", help="Send this one message and exit.")
    ] = None,
    bot_name: Annotated[str, typer.Option(help="The character's name.")] = "Bot",
    memory: Annotated[str, typer.Option(help="The character's persona.")] = "A friendly companion.",
    prompt: Annotated[str, typer.Option(help="The scene that the chat starts in.")] = "",
    seed: Annotated[int | None, typer.Option(help="Random seed, for reproducible replies.")] = None,
    as_json: JsonFlag = False,
) -> None:
    """Chat with a deployed submission. Ctrl-D exits. --json prints one object per reply."""
    client = connect()
    client.info(submission_id)  # Fail on a wrong id before the user types anything.
    fields = {"bot_name": bot_name, "memory": memory, "prompt": prompt, "seed": seed}
    request = ChatRequest.parse(fields)
    messages = _read_messages() if message is None else [message]
    for text in messages:
        request = request.followed_by("user", text)
        with display.err.status("") as status:
            reply = client.chat(
                submission_id, request, lambda reason: status.update(display.plain(reason))
            )
        request = request.followed_by(bot_name, reply.model_output)
        if reply.truncated:
            display.notice(reply.truncated.warning, "yellow")
        if as_json:
            display.print_json(reply, indent=None)
        else:
            display.print_text(f"{bot_name}: {reply.model_output}")


def _read_messages() -> Iterator[str]:
    while True:
        if sys.stdin.isatty():
            display.err.print("You: ", style="bold", end="")
        line = sys.stdin.readline()
        if not line:
            return
        if line.strip():
            yield line.strip()
