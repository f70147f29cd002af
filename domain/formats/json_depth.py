"""A JSON decoder with the same limit of depth on every Python."""

import json
from typing import Any

MAX_DEPTH = 1000  # Python's default recursion limit


class BoundedDecoder(json.JSONDecoder):
    """Newer Pythons parse values that are too deep for the code that then reads them."""

    def raw_decode(self, s: str, idx: int = 0) -> tuple[Any, int]:
        value, end = super().raw_decode(s, idx)
        if s.count("{", idx, end) + s.count("[", idx, end) > MAX_DEPTH:
            _check_depth(value)
        return value, end


def _check_depth(value: Any) -> None:
    level = [value]
    for _ in range(MAX_DEPTH + 1):
        containers = [each for each in level if isinstance(each, dict | list)]
        if not containers:
            return
        level = []
        for each in containers:
            level.extend(each.values() if isinstance(each, dict) else each)
    raise RecursionError
