"""Finds the error that ended vLLM. Its log also has errors that it recovered from."""

import re
import textwrap
from collections.abc import Iterable, Iterator
from typing import NamedTuple

MAX_CHARACTERS = 700
_PREFIX = re.compile(
    r"(?:\((?P<process>\S+ pid=\d+)\) )?"
    r"(?:(?P<level>DEBUG|INFO|WARNING|ERROR|CRITICAL) [\d-]+ [\d:]+ \[[^\]]*\] ?)?"
)
_TRACEBACK = "Traceback (most recent call last):"
# What vLLM logs before the traceback of an error that ends a worker or the engine.
_FATAL = re.compile(r"(EngineCore|WorkerProc) (failed|encountered a fatal error)")
_CHAINED = ("The above exception was", "During handling of the above")
_IGNORED = "Exception ignored"
_DETAILS = re.compile(
    r"(\[type=\w+, input_value=|For further information|Supported architectures).*"
)
_KILLED = re.compile(r"Failed core proc\(s\): \{[^}]*: -(9|15)\b")


class _Line(NamedTuple):
    process: str | None
    level: str | None  # None for what a process printed without logging it
    text: str


def fatal_error(output: Iterable[str]) -> str:
    """The engine's error if it logged one, since the API server then only says that it died."""
    lines = [_parse(line) for line in output]
    for index, line in enumerate(lines):
        if line.level == "ERROR" and _FATAL.match(line.text):
            return _exception(_same_record(lines[index:])) or line.text
    if error := _last_exception(lines, level=None):
        # The registry imports a model in a subprocess, and only logs why that failed.
        if "failed to be inspected" in error:
            return _last_exception(lines, level="ERROR") or error
        return error
    # Without a traceback, only the last line can be the cause, as after a wrong flag.
    last = next((line for line in reversed(lines) if line.text), None)
    return _shorten(last.text) if last and last.level in (None, "ERROR", "CRITICAL") else ""


def engine_was_killed(error: str) -> bool:
    return bool(_KILLED.search(error))


def _parse(line: str) -> _Line:
    prefix = _PREFIX.match(line)
    assert prefix  # Both of its parts are optional.
    return _Line(prefix["process"], prefix["level"], line[prefix.end() :].rstrip())


def _last_exception(lines: list[_Line], level: str | None) -> str:
    """Except those that Python ignored, as in a destructor while it exits."""
    for index in reversed(range(len(lines))):
        starts = lines[index].text == _TRACEBACK and lines[index].level == level
        if starts and not (index and lines[index - 1].text.startswith(_IGNORED)):
            return _exception(_same_record(lines[index:]))
    return ""


def _same_record(lines: list[_Line]) -> Iterator[str]:
    """The first line and its continuation, which other processes' lines may interrupt."""
    first = lines[0]
    for line in lines:
        if line.process == first.process:
            if line.level != first.level:
                return
            yield line.text


def _exception(record: Iterable[str]) -> str:
    """The message of a traceback's last exception. It may have several lines."""
    message: list[str] = []
    in_traceback = chained = False
    for text in record:
        if message and not chained and text.startswith((_TRACEBACK, _IGNORED)):
            break
        if text == _TRACEBACK:
            message = []
            in_traceback = True
            chained = False
        elif text.startswith(_CHAINED):
            chained = True
        elif message or (in_traceback and text and not text.startswith(" ")):
            message.append(_DETAILS.sub("", text))
    return _shorten(" ".join(message))


def _shorten(text: str) -> str:
    return textwrap.shorten(text, MAX_CHARACTERS, placeholder=" …")
