"""Reads CSV and JSON tables, and writes CSV that is safe to open in a spreadsheet."""

import csv
import io
import re
from collections.abc import Callable, Collection, Iterable, Iterator
from functools import lru_cache
from itertools import islice
from typing import Any, NamedTuple

from domain.errors import InvalidInput
from domain.formats.text import decode, json_records

Row = dict[str, Any]

_MAX_HEADER_LINE = 20  # Title rows may come before the header.
_DELIMITERS = ",;\t|"
_BINARY_SIGNATURES = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"PAR1")  # xlsx, xls, Parquet
_FORMULA_START = re.compile(r"\s*[=+\-@]|[\t\r]")


class _Header(NamedTuple):
    line: int
    delimiter: str
    columns: list[str]


@lru_cache(1024)
def column_name(spelling: str) -> str:
    """Normalize a column name: `Model A`, `model-a` and `modelA` all become `modela`."""
    return re.sub(r"[\W_]", "", spelling.casefold())


def read_table(
    content: bytes, name: str, is_header: Callable[[Collection[str]], bool]
) -> Iterator[tuple[int, Row]]:
    """Yield each row of CSV, JSON or JSON lines with its line number, keyed by `column_name`."""
    if content.startswith(_BINARY_SIGNATURES):
        raise InvalidInput(f"{name} is a workbook or another binary table.", "Save it as CSV.")
    text = decode(content, name)
    if text.lstrip().startswith(("{", "[")):
        return _json_rows(text, name)
    return _csv_rows(text, name, is_header)


def csv_line(cells: Iterable[object]) -> str:
    """Format one CSV row, escaping cells that a spreadsheet would run as formulas."""
    out = io.StringIO()
    csv.writer(out, quoting=csv.QUOTE_ALL).writerow(_escape_formula(str(cell)) for cell in cells)
    return out.getvalue()


def _escape_formula(cell: str) -> str:
    return f"'{cell}" if _FORMULA_START.match(cell) else cell


def _json_rows(text: str, name: str) -> Iterator[tuple[int, Row]]:
    for line, row in json_records(text, name):
        if not isinstance(row, dict):
            raise InvalidInput(f"{name}, line {line}: not a JSON object.")
        yield line, {column_name(key): value for key, value in row.items()}


def _csv_rows(
    text: str, name: str, is_header: Callable[[Collection[str]], bool]
) -> Iterator[tuple[int, Row]]:
    csv.field_size_limit(2**31 - 1)  # A cell may contain a whole conversation.
    header = _find_header(text, is_header)
    columns = header.columns
    duplicates = [column for column in columns if column and columns.count(column) > 1]
    if duplicates:
        raise InvalidInput(f"{name}, line {header.line}: duplicate column {duplicates[0]!r}.")

    for line, cells in _cells_below(header, text, name):
        if not _is_blank(cells[len(columns) :]):
            raise InvalidInput(
                f"{name}, line {line}: {len(cells)} cells under {len(columns)} columns.",
                f"Put quotes around cells that contain {header.delimiter!r}.",
            )
        if _is_blank(cells) or _repeats_header(cells, columns):
            continue
        padded = cells + [""] * len(columns)
        yield line, dict(zip(columns, padded, strict=False))


def _cells_below(header: _Header, text: str, name: str) -> Iterator[tuple[int, list[str]]]:
    """Yield each row's cells with the line that it starts on. A cell may span lines."""
    body = islice(io.StringIO(text, newline="\n"), header.line, None)
    reader = csv.reader(body, delimiter=header.delimiter, skipinitialspace=True, strict=True)
    line = header.line + 1
    try:
        for cells in reader:
            yield line, cells
            line = header.line + reader.line_num + 1
    except csv.Error as error:
        raise InvalidInput(
            f"{name}, line {line}: not CSV ({error}).", "Check its quotes."
        ) from None


def _find_header(text: str, is_header: Callable[[Collection[str]], bool]) -> _Header:
    """Find the line and delimiter that yield the expected columns, or default to line 1."""
    candidates = []
    first_lines = text.split("\n", _MAX_HEADER_LINE)[:_MAX_HEADER_LINE]
    for number, line in enumerate(first_lines, start=1):
        for delimiter in sorted(_DELIMITERS, key=line.count, reverse=True):
            cells = next(csv.reader([line], delimiter=delimiter))
            candidates.append(_Header(number, delimiter, _column_names(cells)))
    return next((each for each in candidates if is_header(each.columns)), candidates[0])


def _is_blank(cells: list[str]) -> bool:
    return not any(map(str.strip, cells))


def _repeats_header(cells: list[str], columns: list[str]) -> bool:
    """Concatenated files repeat the header. The first comparison is a fast path."""
    return column_name(cells[0]) == columns[0] and _column_names(cells) == columns


def _column_names(cells: list[str]) -> list[str]:
    return [column_name(cell) for cell in cells]
