"""Decodes text files, and reads the records of JSON files."""

import json
import re
from collections.abc import Callable, Iterator
from typing import Any

from charset_normalizer import from_bytes

from domain.errors import InvalidInput
from domain.formats.file_warnings import FileWarnings, refuse
from domain.formats.json_depth import BoundedDecoder
from domain.values import invisible_character

MAX_BROKEN_LINES = 100  # A file with more is not JSON lines.

# UTF-16, which PowerShell and Excel write, is accepted only with its byte order mark. Legacy
# code pages are left out: they can only be guessed, and a wrong guess corrupts text silently.
_ENCODINGS = ["utf_8", "utf_16"]
_ESCAPED_BYTE = re.compile("[\udc80-\udcff]")  # an invalid byte, after "surrogateescape"
# Concatenated files keep their byte order marks.
_RECORD_START = re.compile(r"[^\s\ufeff,\[\]]")
_COMMENT = re.compile(r"(#|//).*|/\*(?s:.*?)(\*/|\Z)")
_UNINDENTED_LINE = re.compile(r"\n(?=[^\s}\]])")
_CODE_FENCE = re.compile(r"\s*```\w*\n")
_DECODER = BoundedDecoder()
_JSON_REMEDY = "Write one JSON object per line, or one array of objects."


def decode(content: bytes, name: str) -> str:
    """Decode UTF-8 or UTF-16, and normalize line endings."""
    match = from_bytes(content, cp_isolation=_ENCODINGS).best()
    if match is None:
        valid_start = _ESCAPED_BYTE.split(content.decode(errors="surrogateescape"), maxsplit=1)[0]
        line = valid_start.count("\n") + 1
        raise InvalidInput(f"{name}, line {line}: not UTF-8.", "Save the file as UTF-8.")
    text = str(match)
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise InvalidInput(
            f"{name} is not UTF-8 text: line {line} has a NUL byte.", "Save the file as UTF-8."
        )
    return text.replace("\r\n", "\n").replace("\r", "\n")


def without_code_fence(text: str) -> str:
    """Unwrap text that was copied from Markdown as one code block. Line numbers are kept."""
    opening = _CODE_FENCE.match(text)
    if opening and text.rstrip().endswith("\n```"):
        return "\n" * opening[0].count("\n") + text[opening.end() :].rstrip().removesuffix("```")
    return text


def looks_like_json(text: str) -> bool:
    """Whether the first thing in the text, other than comments, opens an object or an array."""
    rest = text.lstrip()
    for _ in range(MAX_BROKEN_LINES):
        if comment := _COMMENT.match(rest):
            rest = rest[comment.end() :].lstrip()
    return rest.startswith(("{", "["))


def json_records(
    text: str,
    name: str,
    warnings: FileWarnings | None = None,
    is_part: Callable[[Any], bool] = lambda _: False,
) -> Iterator[tuple[int, Any]]:
    """Yield each record of JSON lines or of a JSON array, with the line that it starts on.

    Records are parsed one at a time, so they may be pretty-printed and files may be concatenated.
    With `warnings`, a broken record outside an array is skipped. An array whose first item
    `is_part` of a record is one record.
    """
    line = 1
    start = end = 0
    open_arrays = broken = 0
    while match := _RECORD_START.search(text, end):
        line += text.count("\n", start, match.start())
        start = match.start()
        separator = text[end:start]
        open_arrays += _brackets_opened(separator)
        try:
            record, end = _parse(text, start)
            if separator.rstrip().endswith("[") and is_part(record):
                open_arrays -= 1
                record, end = _parse(text, text.rindex("[", 0, start))
        except InvalidInput as error:
            broken += 1
            if warnings is None or open_arrays or broken > MAX_BROKEN_LINES:
                raise refuse(name, f"line {line}", error) from None
            end = _end_of_broken_record(text, start)
            last = line + text[start:end].rstrip().count("\n")
            warnings.skip(f"line {line}" if last == line else f"line {line} to {last}", error)
        else:
            yield line, record
    if open_arrays + _brackets_opened(text[end:]):  # Most likely, the file is truncated.
        line = text.rstrip().count("\n") + 1
        raise InvalidInput(f"{name}, line {line}: not JSON (unmatched bracket).", _JSON_REMEDY)


def _parse(text: str, start: int) -> tuple[Any, int]:
    """Parse the value at `start`, and return it with the position after it."""
    try:
        return _DECODER.raw_decode(text, start)
    except RecursionError:
        raise InvalidInput("nested too deeply.", _JSON_REMEDY) from None
    except json.JSONDecodeError as error:
        raise explain_json(error, _JSON_REMEDY) from None
    except ValueError as error:
        raise InvalidInput(f"not JSON ({error}).", _JSON_REMEDY) from None


def explain_json(error: json.JSONDecodeError, remedy: str = "") -> InvalidInput:
    found = error.doc[error.pos : error.pos + 2]
    position = f"line {error.lineno} column {error.colno}"
    if found.startswith(("#", "//", "/*")):
        return InvalidInput(f"a comment at {position}, which JSON does not allow.", "Remove it.")
    if found.startswith(("'", "\u201c", "\u201d")):
        return InvalidInput(f"not JSON ({found[0]} at {position}).", 'JSON quotes text with ".')
    if found.startswith(("}", "]")) and error.doc[: error.pos].rstrip().endswith(","):
        return InvalidInput(f"not JSON (a trailing comma before {position}).", "Remove it.")
    if error.msg.startswith("Illegal trailing comma"):  # as Python 3.13 and later report it
        return InvalidInput(f"not JSON (a trailing comma at {position}).", "Remove it.")
    if invisible := invisible_character(found[:1].strip("\n\t")):
        return InvalidInput(f"not JSON ({invisible} at {position}).", "Remove it.")
    if error.msg.startswith("Invalid control character"):
        return InvalidInput(
            f"not JSON (a line break or a tab inside quotes at {position}).",
            r"Close the quotes, or write it as \n or \t.",
        )
    return InvalidInput(f"not JSON ({error.msg}: {position}).", remedy)


def _end_of_broken_record(text: str, start: int) -> int:
    """The later lines of a pretty-printed record are indented, or close a bracket."""
    if comment := _COMMENT.match(text, start):
        return comment.end()
    following = _UNINDENTED_LINE.search(text, start)
    return following.start() if following else len(text)


def _brackets_opened(separator: str) -> int:
    return separator.count("[") - separator.count("]")
