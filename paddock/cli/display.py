"""Terminal output. Data goes to stdout; progress and errors go to stderr."""

import re
import sys
from collections.abc import Iterable, Sequence

from pydantic_core import to_json
from rich.cells import cell_len
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from domain.submission.submission import LogLine

out = Console(width=None if sys.stdout.isatty() else 160)
err = Console(stderr=True)

_GAP = 2  # between columns
_MAX_UNSPLIT_WORD = 12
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
    """No cell is truncated, and no id or number is split. If that cannot fit, rows become text."""
    cells = [[plain("-" if cell is None else cell) for cell in row] for row in rows]
    widths = _widths([list(map(str, column)) for column in zip(headers, *cells, strict=True)])
    if widths is None:
        for row in cells:
            named = zip(headers, row, strict=True)
            fields = (Text.assemble((f"{header} ", "dim"), cell) for header, cell in named if cell)
            out.print(Text(" · ").join(fields), end="\n\n")
        return
    sized = zip(headers, widths, strict=True)
    columns = (Column(header, overflow="fold", width=width) for header, width in sized)
    table = Table(*columns, box=None, padding=(0, _GAP, 0, 0), pad_edge=False)
    for row in cells:
        table.add_row(*row)
    out.print(table)


def _widths(columns: Sequence[Sequence[str]]) -> list[int] | None:
    """Narrow the columns that have most to spare, until they fit. Each starts with its header."""
    words = [max(map(cell_len, " ".join(column).split()), default=0) for column in columns]
    minimums = [
        word if column[0] == "id" else min(word, _MAX_UNSPLIT_WORD)
        for word, column in zip(words, columns, strict=True)
    ]
    room = out.width - _GAP * len(columns)
    if sum(minimums) > room:
        return None
    widths = [min(room, max(map(cell_len, column))) for column in columns]
    while sum(widths) > room:
        widths[max(range(len(widths)), key=lambda i: widths[i] - minimums[i])] -= 1
    return widths
