"""Reads a spec as people save it: JSON, YAML, or Python literals pasted from a Chaiverse page."""

import ast
import json
import re
import textwrap
from collections import Counter
from typing import Any

import yaml

from domain.errors import InvalidInput
from domain.formats.text import decode
from domain.nesting import MAX_DEPTH, TOO_DEEP, too_deep

_JSON_WORDS = {"true": True, "false": False, "null": None}
_PASTED_SECTION = re.compile(r"^(\w+):[ \t]*(\{\s*'.*\})[ \t]*$", re.MULTILINE)


def read_spec_file(content: bytes, name: str) -> dict[str, Any]:
    text = decode(content, name)
    try:
        fields = read_literal(text) if text.lstrip().startswith(("{", "[")) else _read_lines(text)
    except ValueError as error:
        raise InvalidInput(f"{name}: {error}.") from None
    if not isinstance(fields, dict):
        raise InvalidInput(
            f"{name} does not hold a spec.",
            'Write one object, such as {"generation_params": {"temperature": 0.8}}.',
        )
    return fields


def read_literal(text: str) -> Any:
    """JSON or a Python literal. Nothing is evaluated."""
    if too_deep(text):
        raise ValueError(TOO_DEEP)
    try:
        return json.loads(text, object_pairs_hook=_without_repeats)
    except json.JSONDecodeError as error:
        problem = f"line {error.lineno}, column {error.colno}: {error.msg}"
    try:
        unindented = re.sub(r"\A(\s*\n)?\s*", r"\1", text.rstrip())  # Line numbers stay true.
        return _value(ast.parse(unindented, mode="eval").body)
    except SyntaxError as error:
        if re.match(r"\s*\{\s*'", text):
            problem = f"line {error.lineno}: {error.msg}"
    except (RecursionError, MemoryError, TypeError):
        pass
    raise ValueError(problem)


def _value(node: ast.expr | None) -> Any:
    match node:
        case ast.Dict(keys, values):
            pairs = zip(map(_value, keys), map(_value, values), strict=True)
            return _without_repeats(list(pairs))
        case ast.List(items) | ast.Tuple(items):
            return [_value(item) for item in items]
        case ast.Name(word) if word in _JSON_WORDS:
            return _JSON_WORDS[word]
        case ast.Constant(str() | int() | float() | None as constant):
            return constant
        case ast.UnaryOp(ast.USub(), ast.Constant(int() | float() as number)):
            return -number
    raise TypeError("not a literal")


def _read_lines(text: str) -> Any:
    """`key: value` lines are YAML, except that YAML would keep the backslash in '\\n'."""
    text = textwrap.dedent(text).removesuffix("\n") + "\n"  # It may end a `|` template.
    as_json = _PASTED_SECTION.sub(
        lambda line: f"{line[1]}: {json.dumps(read_literal(line[2]), ensure_ascii=False)}", text
    )
    try:
        return yaml.load(as_json, _Loader)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise ValueError(f"line {line}: {error.problem}") from None
    except (yaml.YAMLError, RecursionError, LookupError, TypeError, AttributeError):
        raise ValueError("neither JSON nor YAML") from None


class _Loader(yaml.SafeLoader):
    _depth = 0

    def compose_node(self, parent: yaml.Node | None, index: Any) -> Any:
        if self._depth > MAX_DEPTH:
            raise ValueError(TOO_DEEP)
        self._depth += 1
        node = super().compose_node(parent, index)
        self._depth -= 1
        return node

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        _without_repeats([(str(key.value), None) for key, _ in node.value])
        return super().construct_mapping(node, deep)

    def decimal(self, node: yaml.ScalarNode) -> int | str:
        """YAML would read 040 as 32, and 1:30 as 90. The field that gets the text decides."""
        text: str = node.value
        return int(text) if re.fullmatch(r"-?(0|[1-9]\d*)", text) else text


_Loader.add_constructor("tag:yaml.org,2002:int", _Loader.decimal)


def _without_repeats(pairs: list[tuple[Any, Any]]) -> dict[Any, Any]:
    for key, times in Counter(key for key, _ in pairs).items():
        if times > 1:
            raise ValueError(f"the key {key!r} stands {times} times")
    return dict(pairs)
