"""How deeply input may nest, found without parsing it."""

import re
from itertools import accumulate

MAX_DEPTH = 32
TOO_DEEP = f"nested too deeply (more than {MAX_DEPTH} levels)"

# A string may be left open, so that no quote is tried twice.
_NO_BRACKET = re.compile(
    r"""(?:"(?:[^"\\]++|\\.)*+"?|'(?:[^'\\]++|\\.)*+'?|[^"'()\[\]{}]++)++""", re.DOTALL
)
_STEPS = dict.fromkeys("([{", 1) | dict.fromkeys(")]}", -1)


def too_deep(text: str) -> bool:
    """Of JSON, or a Python literal."""
    if sum(map(text.count, "([{")) <= MAX_DEPTH:
        return False
    return MAX_DEPTH + 1 in accumulate(map(_STEPS.__getitem__, _NO_BRACKET.sub("", text)))
