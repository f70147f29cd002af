"""Arguments that several commands take, and what they mean."""

import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from blocks.settings import Settings
from domain.errors import InvalidInput
from domain.formats.spec_file import read_spec_file
from paddock.client import Client

Id = Annotated[str, typer.Argument(metavar="ID", help="A submission's id.")]
Json = Annotated[bool, typer.Option("--json", help="Put only JSON on stdout.")]
NoWait = Annotated[bool, typer.Option("--no-wait", help="Return at once.")]
SpecFile = Annotated[
    Path | None, typer.Option("--spec", metavar="FILE", help="Parameters, as JSON or YAML.")
]
MODEL_HELP = "owner/name, a Hub URL, or a folder."


def connect() -> Client:
    return Client(Settings.load())


def read_input(file: Path) -> bytes:
    return sys.stdin.buffer.read() if str(file) == "-" else file.read_bytes()


def spec_fields(file: Path | None, model: str | None = None) -> dict[str, Any]:
    """The file's fields. MODEL on the command line wins over the file's."""
    fields = read_spec_file(read_input(file), str(file)) if file else {}
    if model:
        fields["model_repo"] = model
    for name in ("model_repo", "base_repo", "reward_repo"):
        if isinstance(fields.get(name), str) and fields[name]:
            fields[name] = locate(fields[name])
    return fields


def locate(repo: str) -> str:
    """A folder as an absolute path, since the platform runs elsewhere; a repo as it is."""
    path = Path(repo).expanduser()
    if path.is_dir():
        return str(path.resolve())
    if repo.startswith((".", "~")):
        raise InvalidInput(f"{repo} is not a folder.", "Check the path.")
    return repo
