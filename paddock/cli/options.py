"""Arguments and options that several commands share, and the functions that read them."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from blocks.settings import Settings
from domain.chat.conversation import Conversation
from domain.errors import InvalidInput
from domain.formats.conversation_file import read_conversations
from domain.formats.spec_file import read_spec_file
from paddock.cli import display
from paddock.client import Client

if TYPE_CHECKING:
    from services.context import Context

SubmissionIdArg = Annotated[
    str, typer.Argument(metavar="ID", help="A submission id, as shown by `paddock list`.")
]
JsonFlag = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]
NoWaitFlag = Annotated[
    bool, typer.Option("--no-wait", help="Return without waiting for the result.")
]
SpecOption = Annotated[
    Path | None,
    typer.Option("--spec", metavar="FILE", help="Submission settings, as JSON or YAML."),
]
MODEL_HELP = "A Hugging Face repo (owner/name or URL), or a local folder."


def connect() -> Client:
    return Client(Settings.load())


def load_context() -> "Context":
    """For commands that use the ledger and the store directly, without the API."""
    from services.context import Context

    settings = Settings.load()
    settings.home.mkdir(mode=0o700, parents=True, exist_ok=True)
    return Context.configured(settings)


def read_input(file: Path) -> bytes:
    return sys.stdin.buffer.read() if str(file) == "-" else file.read_bytes()


def load_conversations(path: Path) -> list[Conversation]:
    """Read a conversation file, and print what was skipped to stderr."""
    file = read_conversations(read_input(path), str(path))
    for warning in file.warnings:
        display.notice(warning, "yellow")
    return file.conversations


def spec_fields(file: Path | None, model: str | None = None) -> dict[str, Any]:
    """Read a spec file. MODEL on the command line overrides the file's `model_repo`."""
    fields = read_spec_file(read_input(file), str(file)) if file else {}
    if model:
        fields["model_repo"] = model
    for name in ("model_repo", "base_repo", "reward_repo"):
        if isinstance(fields.get(name), str) and fields[name]:
            fields[name] = resolve_repo(fields[name])
    return fields


def resolve_repo(repo: str) -> str:
    """Make a folder's path absolute, since the platform has another working directory."""
    path = Path(repo).expanduser()
    if path.is_dir():
        return str(path.resolve())
    if repo.startswith((".", "~")):
        raise InvalidInput(f"{repo} is not a folder.", "Check the path.")
    return repo
