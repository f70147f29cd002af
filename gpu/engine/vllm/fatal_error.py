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
_ENGINE_DIED = "Engine core initialization failed"
_ENGINE_VANISHED = "engine core exited unexpectedly"  # after its start, as by a signal
_NOT_INSPECTED = "failed to be inspected"
# vLLM may not know the exit code yet. An engine that died without a word was probably killed.
_KILLED = re.compile(r"Failed core proc\(s\): \{(\}|[^}]*: -(9|15)\b)")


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
    if any(_ENGINE_VANISHED in line.text for line in lines):
        return "Its engine process was killed or crashed, and logged no error."
    uncaught = _exceptions(lines, level=None)
    if uncaught and _ENGINE_DIED in uncaught[-1]:  # It may have printed why, without logging it.
        return uncaught[-2:][0]
    if uncaught and _NOT_INSPECTED in uncaught[-1]:  # The cause is only logged.
        return (_exceptions(lines, level="ERROR") or uncaught)[-1]
    if uncaught:
        return uncaught[-1]
    # Without a traceback, only the last line can be the cause, as after a wrong flag.
    last = next((line for line in reversed(lines) if line.text), None)
    return _shorten(last.text) if last and last.level in (None, "ERROR", "CRITICAL") else ""


def engine_was_killed(error: str) -> bool:
    return bool(_KILLED.search(error))


def _parse(line: str) -> _Line:
    prefix = _PREFIX.match(line)
    assert prefix  # Both of its parts are optional.
    return _Line(prefix["process"], prefix["level"], line[prefix.end() :].rstrip())


def _exceptions(lines: list[_Line], level: str | None) -> list[str]:
    """Except those that Python ignored, as in a destructor while it exits."""
    return [
        _exception(_same_record(lines[index:]))
        for index, line in enumerate(lines)
        if (line.text, line.level) == (_TRACEBACK, level)
        and not lines[index - 1].text.startswith(_IGNORED)
    ]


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
