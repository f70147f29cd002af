"""Terminal output. Data goes to stdout; progress and errors go to stderr."""

import re
import sys
from collections.abc import Iterable, Sequence

from pydantic_core import to_json
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from domain.submission.submission import LogLine

out = Console(width=None if sys.stdout.isatty() else 160)
err = Console(stderr=True)

_LEVEL_STYLES = {"WARNING": "yellow", "ERROR": "red"}
_CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def plain(value: object, style: str = "") -> Text:
    """Make untrusted text safe to print: no Rich markup, and control characters are escaped."""
    text = _CONTROL_CHARACTER.sub(lambda match: ascii(match[0]).strip("'"), str(value))
    return Text(text, style)


def print_text(text: object, style: str = "") -> None:
    out.print(plain(text, style), soft_wrap=True)


def notice(message: object, style: str = "") -> None:
    """Print a status message, warning or error to stderr."""
    err.print(plain(message, style), soft_wrap=True)


def print_json(data: object, indent: int | None = 2) -> None:
    print(to_json(data, indent=indent, ensure_ascii=True).decode(), flush=True)


def log_line(line: LogLine) -> Text:
    time = plain(f"{line.timestamp.astimezone():%H:%M:%S} ", "dim")
    return Text.assemble(time, plain(line.entry, _LEVEL_STYLES.get(line.level, "")))


def print_table(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    # Never truncate a cell, and never wrap an id: users copy them.
    columns = (Column(header, overflow="fold", no_wrap=header == "id") for header in headers)
    table = Table(*columns, box=None, pad_edge=False)
    for row in rows:
        table.add_row(*(plain("-" if cell is None else cell) for cell in row))
    out.print(table)
