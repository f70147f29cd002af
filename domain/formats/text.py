"""Decodes text files, and reads the records of JSON files."""

import json
import re
from collections.abc import Iterator
from typing import Any

from charset_normalizer import from_bytes

from domain.errors import InvalidInput

# UTF-16, which PowerShell and Excel write, is accepted only with its byte order mark. Legacy
# code pages are left out: they can only be guessed, and a wrong guess corrupts text silently.
_ENCODINGS = ["utf_8", "utf_16"]
_ESCAPED_BYTE = re.compile("[\udc80-\udcff]")  # an invalid byte, after "surrogateescape"
# Concatenated files keep their byte order marks.
_RECORD_START = re.compile(r"[^\s\ufeff,\[\]]")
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
        raise InvalidInput(f"{name} is not UTF-8 text.", "Save the file as UTF-8.")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def json_records(text: str, name: str) -> Iterator[tuple[int, Any]]:
    """Yield each record of JSON lines or of a JSON array, with the line that it starts on.

    Records are parsed one at a time, so they may be pretty-printed and files may be concatenated.
    """
    decoder = json.JSONDecoder()
    line = 1
    start = end = 0
    open_arrays = 0
    while match := _RECORD_START.search(text, end):
        line += text.count("\n", start, match.start())
        start = match.start()
        open_arrays += _brackets_opened(text[end:start])
        try:
            record, end = decoder.raw_decode(text, start)
        except RecursionError:
            raise InvalidInput(f"{name}, line {line}: nested too deeply.", _JSON_REMEDY) from None
        except ValueError as error:
            raise InvalidInput(f"{name}, line {line}: not JSON ({error}).", _JSON_REMEDY) from None
        yield line, record
    if open_arrays + _brackets_opened(text[end:]):  # Most likely, the file is truncated.
        line = text.rstrip().count("\n") + 1
        raise InvalidInput(f"{name}, line {line}: not JSON (unmatched bracket).", _JSON_REMEDY)


def _brackets_opened(separator: str) -> int:
    return separator.count("[") - separator.count("]")
