"""Text files as editors and shells save them."""

import codecs
import json
from collections.abc import Iterator
from typing import Any

from domain.errors import InvalidInput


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


def json_lines(content: bytes, name: str) -> Iterator[tuple[int, Any]]:
    """Each line's number and value. Blank lines are passed over."""
    for number, line in enumerate(decode(content, name).split("\n"), start=1):
        if not line.strip():
            continue
        try:
            yield number, json.loads(line)
        except (ValueError, RecursionError) as error:
            raise InvalidInput(
                f"{name}, line {number}: not JSON ({getattr(error, 'msg', 'too deep or long')}).",
                "Write one JSON object a line.",
            ) from None
