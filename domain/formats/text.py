"""Text files as editors and shells save them."""

import codecs
import json
import re
from collections.abc import Iterator
from typing import Any

from domain.errors import InvalidInput
from domain.nesting import TOO_DEEP, too_deep

_SPACE = re.compile(r"[\s\ufeff]*")  # Files that were joined keep their byte order marks.


def decode(content: bytes, name: str) -> str:
    """UTF-8, or the UTF-16 that PowerShell writes, with any kind of line ending."""
    wide = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = content.decode("utf-16" if wide else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = content[: error.start].count(b"\n") + 1
        raise InvalidInput(f"{name}, line {line}: not UTF-8.", "Save the file as UTF-8.") from None
    if "\0" in text:
        raise InvalidInput(f"{name} is not UTF-8 text.", "Save the file as UTF-8.")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def json_records(text: str, name: str) -> Iterator[tuple[int, Any]]:
    """Each value with its line: of JSON lines, or the items of one JSON array."""
    decoder, line, counted = json.JSONDecoder(), 1, 0

    def skip_space(position: int) -> int:
        space = _SPACE.match(text, position)
        return space.end() if space else position

    def not_json(position: int, cause: str) -> InvalidInput:
        number = text.count("\n", 0, position) + 1
        return InvalidInput(
            f"{name}, line {number}: not JSON ({cause}).",
            "Write one JSON object a line, or one array of them.",
        )

    at = skip_space(0)
    while at < len(text):
        in_array = text[at] == "["
        at = skip_space(at + in_array)
        while not (in_array and text.startswith("]", at)):
            line, counted = line + text.count("\n", counted, at), at
            try:
                value, at = decoder.raw_decode(text, at)
            except json.JSONDecodeError as error:
                # A line that is cut short is noticed only at the start of the next.
                cut = not in_array and text[error.pos - 1 : error.pos + 1] in ("\n{", "\n")
                raise not_json(at if cut else error.pos, error.msg) from None
            except (ValueError, RecursionError):
                raise not_json(at, "too deep or long") from None
            if too_deep(text[counted:at]):
                raise InvalidInput(f"{name}, line {line}: {TOO_DEEP}.")
            yield line, value
            at = skip_space(at)
            if not in_array:
                break
            if not text.startswith((",", "]"), at):
                raise not_json(at, "Expecting ',' or ']'")
            at = skip_space(at + (text[at] == ","))
        at = skip_space(at + in_array)
