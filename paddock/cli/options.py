"""Arguments and options that several commands share, and the functions that read them."""

import sys
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from blocks.settings import Settings
from domain.chat.conversation import Conversation
from domain.errors import InvalidInput, explain
from domain.formats.conversation_file import read_conversations
from domain.formats.spec_file import read_spec_file
from domain.values import counted
from paddock.cli import display
from paddock.client import Client

if TYPE_CHECKING:
    from services.context import Context

SubmissionIdArg = Annotated[
    str, typer.Argument(metavar="ID", help="A submission id or alias, as shown by `paddock list`.")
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


def load_conversations(path: Path, with_reply: bool = False) -> list[Conversation]:
    """Read a conversation file or a folder of them, and print the warnings to stderr."""
    if not path.is_dir():
        return _load_file(path, with_reply)
    found = []
    for file in sorted(path.iterdir()):
        try:
            if not file.is_file():
                raise InvalidInput(f"{file} is not a file.", "Subfolders are not read.")
            found += _load_file(file, with_reply)
        except (InvalidInput, OSError) as error:
            print_warnings([f"Skipped a file: {explain(error)}"])
    if not found:
        raise InvalidInput(f"{path} contains no conversations.")
    distinct = list(dict.fromkeys(found))
    if duplicates := len(found) - len(distinct):
        print_warnings([f"{path}: dropped {counted(duplicates, 'duplicate conversation')}."])
    return distinct


def _load_file(path: Path, with_reply: bool) -> list[Conversation]:
    file = read_conversations(read_input(path), str(path), with_reply=with_reply)
    print_warnings(file.warnings)
    return file.conversations


def print_warnings(warnings: Iterable[str]) -> None:
    for warning in warnings:
        display.notice(warning, "yellow")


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
