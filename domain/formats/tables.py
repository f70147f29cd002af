"""Reads CSV, JSON and Parquet tables, and writes CSV that is safe to open in a spreadsheet."""

import codecs
import csv
import io
import re
from collections.abc import Callable, Collection, Iterable, Iterator
from functools import lru_cache
from itertools import islice
from typing import Any, NamedTuple

from domain.errors import InvalidInput
from domain.formats.file_warnings import FileWarnings, refuse
from domain.formats.parquet import PARQUET_SIGNATURE, parquet_rows
from domain.formats.text import decode, json_records, looks_like_json, without_code_fence

Row = dict[str, Any]
IsHeader = Callable[[Collection[str]], bool]

_MAX_HEADER_LINE = 20  # Title rows may come before the header.
_DELIMITERS = ",;\t|"
_OTHER_FORMATS = {
    b"PK\x03\x04": ("a workbook or a zip archive", "Save it as CSV, or unpack it."),
    b"\xd0\xcf\x11\xe0": ("a workbook", "Save it as CSV."),
    b"\x1f\x8b": ("compressed with gzip", "Unpack it."),
    b"\x28\xb5\x2f\xfd": ("compressed with zstd", "Unpack it."),
    b"ARROW1": ("an Arrow file", "Save it as Parquet."),
    b"\xff\xff\xff\xff": ("an Arrow file", "Save it as Parquet."),
    b"<!DOCTYPE html": ("a web page", "Download the file itself, not the page that shows it."),
    b"version https://git-lfs": ("a Git LFS pointer", "Download its content with `git lfs pull`."),
}
_JSON_LINE = re.compile(r'^\{"[^"]*" ?:', re.MULTILINE)
_FORMULA_START = re.compile(r"\s*[=+\-@]|[\t\r]")


class _Header(NamedTuple):
    line: int
    delimiter: str
    columns: list[str]

    @property
    def exported(self) -> bool:
        """Whether Paddock wrote the file. In any other, a leading apostrophe is content."""
        return "chosensubmission" in self.columns


@lru_cache(1024)
def column_name(spelling: str) -> str:
    """Normalize a column name: `Model A`, `model-a` and `modelA` all become `modela`."""
    return re.sub(r"[\W_]", "", spelling.casefold())


def read_table(
    content: bytes, name: str, is_header: IsHeader, warnings: FileWarnings | None = None
) -> Iterator[tuple[str, Row]]:
    """Yield each row with its place, such as "line 2", keyed by `column_name`.

    With `warnings`, a malformed row is skipped. Without, it is an error.
    """
    for place, record in read_records(content, name, is_header, warnings):
        try:
            row = as_row(record)
        except InvalidInput as error:
            _reject(name, place, error, warnings)
        else:
            yield place, {column_name(key): value for key, value in row.items()}


def as_row(record: Any) -> Row:
    if not isinstance(record, dict):
        raise InvalidInput("not a JSON object.")
    if len(record) > 1 and all(map(_is_column, record.values())):
        raise InvalidInput(
            "a table stored by column.",
            'Write one object per row: in pandas, use to_json(orient="records").',
        )
    return record


def read_records(
    content: bytes,
    name: str,
    is_header: IsHeader,
    warnings: FileWarnings | None = None,
    is_part: Callable[[Any], bool] = lambda _: False,
    header_remedy: str = "",
) -> Iterator[tuple[str, Any]]:
    """Yield each record of Parquet, CSV, JSON or JSON lines, with its place.

    A CSV file without the expected columns is refused if there is a `header_remedy`. Otherwise,
    its header is line 1.
    """
    if content.startswith(PARQUET_SIGNATURE):
        return parquet_rows(content, name)
    for signature, (kind, remedy) in _OTHER_FORMATS.items():
        if content[:30].lower().startswith(signature.lower()):
            raise InvalidInput(f"{name} is {kind}.", remedy)
    text = without_code_fence(decode(content, name))
    if not text.strip():
        return iter(())
    header = None if looks_like_json(text) else _find_header(text, is_header)
    has_columns = header is not None and is_header(header.columns)
    if header is None or (not has_columns and _JSON_LINE.search(text)):
        return _json_rows(json_records(text, name, warnings, is_part))
    if header_remedy and not has_columns:
        raise InvalidInput(
            f"{name} is neither JSON nor a table with the expected columns.", header_remedy
        )
    return _csv_rows(_exact_if_exported(content, text, header), name, header, warnings)


def csv_line(cells: Iterable[object]) -> str:
    """Format one CSV row, escaping cells that a spreadsheet would run as formulas."""
    out = io.StringIO()
    csv.writer(out, quoting=csv.QUOTE_ALL).writerow(_escape_formula(str(cell)) for cell in cells)
    return out.getvalue()


def _escape_formula(cell: str) -> str:
    """A cell that looks escaped is escaped too, so that `_unescape_formula` is the inverse."""
    return f"'{cell}" if _FORMULA_START.match(cell.lstrip("'")) else cell


def _unescape_formula(cell: str) -> str:
    return cell.removeprefix("'") if _FORMULA_START.match(cell.lstrip("'")) else cell


def _exact_if_exported(content: bytes, text: str, header: _Header) -> str:
    """An export's rows end in CRLF and its prompts' lines in LF, so a CR in a cell is content."""
    untouched = content.startswith(codecs.BOM_UTF8) and re.search(rb"[^\r]\n", content)
    return content.decode("utf-8-sig") if header.exported and untouched else text


def _reject(name: str, place: str, error: InvalidInput, warnings: FileWarnings | None) -> None:
    if warnings is None:
        raise refuse(name, place, error)
    warnings.skip(place, error)


def _json_rows(records: Iterator[tuple[int, Any]]) -> Iterator[tuple[str, Any]]:
    for number, (line, record) in enumerate(records, start=1):
        # The line alone is ambiguous when several records share it.
        yield f"line {line}" if line >= number else f"line {line}, record {number}", record


def _is_column(value: Any) -> bool:
    """A list of texts, or an object keyed by row number."""
    if isinstance(value, dict):
        return bool(value) and all(str(key).isdigit() for key in value)
    return isinstance(value, list) and bool(value) and all(isinstance(each, str) for each in value)


def _csv_rows(
    text: str, name: str, header: _Header, warnings: FileWarnings | None
) -> Iterator[tuple[str, Row]]:
    columns = header.columns
    duplicates = [column for column in columns if column and columns.count(column) > 1]
    if duplicates:
        raise InvalidInput(f"{name}, line {header.line}: duplicate column {duplicates[0]!r}.")

    for line, cells in _cells_below(header, text, name):
        if not _is_blank(cells[len(columns) :]):
            error = InvalidInput(
                f"{len(cells)} cells under {len(columns)} columns.",
                f"Put quotes around cells that contain {header.delimiter!r}.",
            )
            _reject(name, f"line {line}", error, warnings)
        elif not _is_blank(cells) and not _repeats_header(cells, columns):
            values = list(map(_unescape_formula, cells)) if header.exported else cells
            padded = values + [""] * len(columns)
            yield f"line {line}", dict(zip(columns, padded, strict=False))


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


def _find_header(text: str, is_header: IsHeader) -> _Header:
    """Find the line and delimiter that yield the expected columns, or default to line 1."""
    csv.field_size_limit(2**31 - 1)  # A cell may contain a whole conversation.
    candidates = []
    first_lines = text.split("\n", _MAX_HEADER_LINE)[:_MAX_HEADER_LINE]
    for number, line in enumerate(first_lines, start=1):
        in_cell = "".join(first_lines[: number - 1]).count('"') % 2 == 1
        for delimiter in sorted(_DELIMITERS, key=line.count, reverse=True):
            cells = next(csv.reader([line], delimiter=delimiter))
            if len(cells) > 1 or not in_cell:  # A cell may have the line "### Instruction:".
                candidates.append(_Header(number, delimiter, _column_names(cells)))
    return next((each for each in candidates if is_header(each.columns)), candidates[0])


def _is_blank(cells: list[str]) -> bool:
    return not any(map(str.strip, cells))


def _repeats_header(cells: list[str], columns: list[str]) -> bool:
    """Concatenated files repeat the header. The first comparison is a fast path."""
    return column_name(cells[0]) == columns[0] and _column_names(cells) == columns


def _column_names(cells: list[str]) -> list[str]:
    return [column_name(cell) for cell in cells]
