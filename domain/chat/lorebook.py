"""A character's lorebook: facts that enter the prompt when the chat mentions their keywords."""

import logging
import math
import re
import time
from collections.abc import Sequence
from typing import Literal

import regex
from pydantic import Field, field_validator

from domain.values import Input, Name, Text, omitted

MAX_ENTRIES = 5000
MAX_ROUNDS = 5  # of recursive scanning
MAX_REPEAT_FACTOR = 256  # The regex compiler unrolls repeats, so nested ones multiply its work.
MAX_REGEX_SECONDS = 0.25  # for one key
MAX_SCAN_SECONDS = 2  # of CPU time, for all keys

Logic = Literal["any", "all", "none", "not_all"]

_REGEX_KEY = re.compile(r"/(.+)/([gimsuy]*)", re.DOTALL)
_FLAGS = {"i": regex.IGNORECASE, "m": regex.MULTILINE, "s": regex.DOTALL}
_NOT_JAVASCRIPT = re.compile(r"(?<!\\)(\\\\)*\(\?(?![:=!<]|i\))")  # such as recursion

log = logging.getLogger(__name__)


class LoreEntry(Input):
    keys: tuple[Name, ...] = Field(default=(), description="Text, or a regex as `/pattern/flags`.")
    content: Text
    constant: bool = omitted(False, description="Always active.")
    secondary_keys: tuple[Name, ...] = omitted(())
    secondary_logic: Logic = omitted("any", description="How many secondary keys must occur.")
    case_sensitive: bool = omitted(False)
    whole_words: bool = omitted(False)
    scan_depth: int | None = omitted(None, ge=0, description="Overrides the lorebook's.")
    exclude_recursion: bool = omitted(False, description="No other entry activates this one.")
    prevent_recursion: bool = omitted(False, description="This entry activates no other.")

    @field_validator("keys", "secondary_keys")
    @classmethod
    def _check_regexes(cls, keys: tuple[str, ...]) -> tuple[str, ...]:
        for key in filter(is_regex, keys):
            _compile(key)
        return keys


class Lorebook(Input):
    entries: tuple[LoreEntry, ...] = Field(
        default=(), max_length=MAX_ENTRIES, description="In the order of the prompt."
    )
    scan_depth: int | None = omitted(
        None, ge=0, description="How many of the newest messages are scanned. By default, all."
    )
    recursive: bool = omitted(False, description="Also scan the text of active entries.")

    def lore(self, messages: Sequence[str]) -> str:
        """The text of the entries that these messages, oldest first, activate."""
        deadline = time.thread_time() + MAX_SCAN_SECONDS
        active: dict[int, LoreEntry] = {}
        for _ in range(MAX_ROUNDS if self.recursive else 1):
            found = self._scan(messages, active, deadline)
            if not found:
                break
            active |= found
        if time.thread_time() > deadline:
            log.warning("Scanning the lorebook timed out, so some keys count as not found.")
        return "\n".join(active[index].content for index in sorted(active))

    def _scan(
        self, messages: Sequence[str], active: dict[int, LoreEntry], deadline: float
    ) -> dict[int, LoreEntry]:
        """The entries, by index, that the messages and the active entries newly activate."""
        lore = [each.content for each in active.values() if not each.prevent_recursion]
        scanners: dict[int | None, _Scanner] = {}

        def activates(entry: LoreEntry) -> bool:
            if time.thread_time() > deadline:
                return False
            depth = self.scan_depth if entry.scan_depth is None else entry.scan_depth
            if depth not in scanners:
                newest = list(messages)[::-1][:depth]
                scanners[depth] = _Scanner("\n".join(newest[::-1] + lore), deadline)
            return scanners[depth].activates(entry)

        return {
            index: entry
            for index, entry in enumerate(self.entries)
            if index not in active and not (active and entry.exclude_recursion)
            if entry.constant or activates(entry)
        }


def is_regex(key: str) -> bool:
    return _REGEX_KEY.fullmatch(key) is not None


def _compile(key: str) -> "regex.Pattern[str]":
    """Compile a key of the form `/pattern/flags`, or raise a ValueError that says why not."""
    pattern, _, flags = key[1:].rpartition("/")
    minimums = [int(count) for count in re.findall(r"\{(\d+)", pattern)]
    repeat_factor = math.prod(count + 1 for count in minimums) * 2 ** pattern.count(")+")
    if repeat_factor > MAX_REPEAT_FACTOR or _NOT_JAVASCRIPT.search(pattern):
        raise ValueError(f"the regex {key} is too complex")
    try:
        return regex.compile(pattern, sum(_FLAGS.get(flag, 0) for flag in set(flags)))
    except regex.error as error:
        raise ValueError(f"the regex {key} is invalid ({error})") from None


class _Scanner:
    """Looks for keys in one text."""

    def __init__(self, text: str, deadline: float) -> None:
        self._text = text
        self._lowercase = text.lower()
        self._deadline = deadline

    def activates(self, entry: LoreEntry) -> bool:
        if not any(self._has(key, entry) for key in entry.keys):
            return False
        found = [self._has(key, entry) for key in entry.secondary_keys]
        logic = {
            "any": any(found),
            "all": all(found),
            "none": not any(found),
            "not_all": not all(found),
        }
        return not found or logic[entry.secondary_logic]

    def _has(self, key: str, entry: LoreEntry) -> bool:
        if not key or time.thread_time() > self._deadline:
            return False
        if is_regex(key):
            return self._matches(key)
        text = self._text if entry.case_sensitive else self._lowercase
        key = key if entry.case_sensitive else key.lower()
        if key not in text or not entry.whole_words:
            return key in text
        # As in SillyTavern, only ASCII continues a word: Chinese and Japanese have no spaces.
        return re.search(rf"(?<!\w){re.escape(key)}(?!\w)", text, re.ASCII) is not None

    def _matches(self, key: str) -> bool:
        """A timeout is no error, or one stored chat could break every export and training."""
        try:
            return _compile(key).search(self._text, timeout=MAX_REGEX_SECONDS) is not None
        except TimeoutError:
            log.warning("The lorebook key %r timed out, and counts as not found.", key)
            return False
