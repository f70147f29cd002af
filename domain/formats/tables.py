"""Tables as tools and spreadsheets save them, and as spreadsheets can safely open them."""

import csv
import io
import re
from collections.abc import Callable, Collection, Iterable, Iterator
from functools import lru_cache
from itertools import islice
from typing import Any

from domain.errors import InvalidInput
from domain.formats.text import decode, json_records

Row = dict[str, Any]

_TITLE_ROWS = 20  # how far down a header may stand
_DELIMITERS = ",;\t|"


@lru_cache(1024)
def column_name(spelling: str) -> str:
    """`Model A`, `model-a` and `modelA` are all `modela`."""
    return re.sub(r"[\W_]", "", spelling.casefold())


def read_table(
    content: bytes, name: str, is_header: Callable[[Collection[str]], bool]
) -> Iterator[tuple[int, Row]]:
    """Each row of CSV, JSON or JSON lines, with its line. Keys are as `column_name` gives them."""
    if content.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"PAR1")):
        raise InvalidInput(f"{name} is a workbook or another binary table.", "Save it as CSV.")
    text = decode(content, name)
    if text.lstrip().startswith(("{", "[")):
        return _json_rows(text, name)
    return _csv_rows(text, name, is_header)


def csv_line(cells: Iterable[object]) -> str:
    """A cell that a spreadsheet would take for a formula gets an apostrophe, and stays text."""
    out = io.StringIO()
    safe = (re.sub(r"\A(?=\s*[=+\-@]|[\t\r])", "'", str(cell)) for cell in cells)
    csv.writer(out, quoting=csv.QUOTE_ALL).writerow(safe)
    return out.getvalue()


def _json_rows(text: str, name: str) -> Iterator[tuple[int, Row]]:
    for line, row in json_records(text, name):
        if not isinstance(row, dict):
            raise InvalidInput(f"{name}, line {line}: not a JSON object.")
        yield line, {column_name(key): value for key, value in row.items()}


def _csv_rows(
    text: str, name: str, is_header: Callable[[Collection[str]], bool]
) -> Iterator[tuple[int, Row]]:
    csv.field_size_limit(2**31 - 1)  # A cell may hold a whole conversation.
    line, delimiter, header = _find_header(text, is_header)
    if repeated := [column for column in header if column and header.count(column) > 1]:
        raise InvalidInput(f"{name}, line {line}: the column {repeated[0]!r} stands twice.")
    lines = islice(io.StringIO(text, newline="\n"), line, None)
    reader, skipped = (
        csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True),
        line,
    )
    try:
        for cells in reader:
            first, line = line + 1, skipped + reader.line_num
            if any(cell.strip() for cell in cells[len(header) :]):
                raise InvalidInput(
                    f"{name}, line {first}: {len(cells)} cells under {len(header)} columns.",
                    f"Put quotes around cells that hold {delimiter!r}.",
                )
            blank = not any(map(str.strip, cells))
            again = not blank and column_name(cells[0]) == header[0] and _names(cells) == header
            if not (blank or again):
                yield first, dict(zip(header, cells + [""] * len(header), strict=False))
    except csv.Error as error:
        raise InvalidInput(
            f"{name}, line {line + 1}: not CSV ({error}).", "Check its quotes."
        ) from None


def _find_header(
    text: str, is_header: Callable[[Collection[str]], bool]
) -> tuple[int, str, list[str]]:
    """Its line, the delimiter and the columns; failing that, the first line's."""
    guesses = [
        (number, delimiter, _names(next(csv.reader([line], delimiter=delimiter))))
        for number, line in enumerate(text.split("\n", _TITLE_ROWS)[:_TITLE_ROWS], start=1)
        for delimiter in sorted(_DELIMITERS, key=line.count, reverse=True)
    ]
    return next((guess for guess in guesses if is_header(guess[2])), guesses[0])


def _names(cells: list[str]) -> list[str]:
    return [column_name(cell) for cell in cells]
