"""Recognises a reply after a user or a client has edited, trimmed or continued it."""

import re

_SPEAKER = re.compile(r"^[^:]{1,60}: ")  # A client may put the name into the message.
_GRAM = 6  # characters, since not every script has spaces
_MIN_GRAMS = 10  # so that a word or two cannot match a long text that contains it
_MIN_OVERLAP = 0.5


def normalised(text: str) -> str:
    """Clients strip whitespace and collapse blank lines."""
    return " ".join(text.split())


def similarity(original: str, quoted: str) -> float:
    """1 if they are the same, and 0 unless half of the shorter text is in the longer one."""
    quoted = normalised(quoted)
    if normalised(original) in (quoted, _SPEAKER.sub("", quoted)):
        return 1
    ours = _grams(original)
    theirs = _grams(quoted)
    shared = len(ours & theirs)
    if shared < _MIN_OVERLAP * max(_MIN_GRAMS, min(len(ours), len(theirs))):
        return 0
    return shared / (len(ours | theirs) + 1)


def _grams(text: str) -> set[str]:
    text = normalised(text).casefold()
    return {text[start : start + _GRAM] for start in range(len(text) - _GRAM + 1)}
