"""Reads a spec file: JSON, YAML, or Python literals pasted from a Chaiverse page."""

import ast
import json
import re
import textwrap
from collections import Counter
from contextlib import suppress
from typing import Any

import yaml

from domain.errors import InvalidInput
from domain.formats.json_depth import BoundedDecoder
from domain.formats.text import decode, explain_json, without_code_fence
from domain.values import invisible_character

_TOO_DEEP = "nested too deeply"
_JSON_WORDS = {"true": True, "false": False, "null": None}
_KEY_WITHOUT_SPACE = re.compile(r"^ *[a-z_]+:([\xa0\u2000-\u200b\u202f\u3000])", re.MULTILINE)
_PASTED_SECTION = re.compile(r"^(\w+):[ \t]*(\{\s*'.*\})[ \t]*$", re.MULTILINE)


def read_spec_file(content: bytes, name: str) -> dict[str, Any]:
    fields = read_document(content, name)
    if not isinstance(fields, dict):
        raise InvalidInput(
            f"{name} does not contain a spec.",
            'Write one object, such as {"generation_params": {"temperature": 0.8}}.',
        )
    return fields


def read_document(content: bytes, name: str) -> Any:
    text = without_code_fence(decode(content, name))
    is_literal = text.lstrip().startswith(("{", "[", "//", "/*"))
    try:
        return read_literal(text) if is_literal else _read_yaml(text)
    except ValueError as error:
        raise InvalidInput(f"{name}: {error}.") from None


def read_literal(text: str) -> Any:
    """Parse JSON or a Python literal, without evaluating anything."""
    try:
        return json.loads(text, cls=BoundedDecoder, object_pairs_hook=_unique_keys)
    except RecursionError:
        raise ValueError(_TOO_DEEP) from None
    except json.JSONDecodeError as error:
        problem = str(explain_json(error)).removesuffix(".")
    try:
        unindented = re.sub(r"\A(\s*\n)?\s*", r"\1", text.rstrip())  # keeps line numbers
        return _literal_value(ast.parse(unindented, mode="eval").body)
    except SyntaxError as error:
        if re.match(r"[\s\[]*\{\s*'", text):  # It looks like Python, so Python's error is better.
            problem = f"line {error.lineno}: {error.msg}"
    except (RecursionError, MemoryError, TypeError):
        pass
    raise ValueError(problem)


def _literal_value(node: ast.expr | None) -> Any:
    match node:
        case ast.Dict(keys, values):
            pairs = zip(map(_literal_value, keys), map(_literal_value, values), strict=True)
            return _unique_keys(list(pairs))
        case ast.List(items) | ast.Tuple(items):
            return [_literal_value(item) for item in items]
        case ast.Name(word) if word in _JSON_WORDS:
            return _JSON_WORDS[word]
        case ast.Constant(str() | int() | float() | None as constant):
            return constant
        case ast.UnaryOp(ast.USub(), ast.Constant(int() | float() as number)):
            return -number
    raise TypeError("not a literal")


def _read_yaml(text: str) -> Any:
    text = textwrap.dedent(text).removesuffix("\n") + "\n"  # A `|` block needs its last newline.
    _check_spaces(text)
    text = _PASTED_SECTION.sub(_section_as_json, text)
    try:
        return yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise ValueError(f"line {line}: {error.problem}") from None
    except RecursionError:
        raise ValueError(_TOO_DEEP) from None
    except (yaml.YAMLError, LookupError, TypeError, AttributeError):
        raise ValueError("neither JSON nor YAML") from None


def _check_spaces(text: str) -> None:
    """YAML reads `key:` and a no-break space as text, which is right only in quotes or a block."""
    keys = list(_KEY_WITHOUT_SPACE.finditer(text))
    with suppress(yaml.YAMLError):
        for token in yaml.scan(text) if keys else ():
            if isinstance(token, yaml.ScalarToken) and not token.plain:
                quoted = range(token.start_mark.index, token.end_mark.index)
                keys = [key for key in keys if key.start(1) not in quoted]
    if keys:
        line = text.count("\n", 0, keys[0].start()) + 1
        raise ValueError(f"line {line}: {invisible_character(keys[0][1])}, follows the key's colon")


def _section_as_json(section: re.Match[str]) -> str:
    """Rewrite a pasted Python dict as JSON, because YAML would keep the backslash in '\\n'."""
    key, literal = section.groups()
    return f"{key}: {json.dumps(read_literal(literal), ensure_ascii=False)}"


class _Loader(yaml.SafeLoader):
    """Rejects duplicate keys, and reads integers only as decimal."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        _unique_keys([(str(key.value), None) for key, _ in node.value])
        return super().construct_mapping(node, deep)

    def decimal(self, node: yaml.ScalarNode) -> int | str:
        """YAML would read 040 as 32, and 1:30 as 90. Leave such text for the field to parse."""
        text: str = node.value
        return int(text) if re.fullmatch(r"-?(0|[1-9]\d*)", text) else text


_Loader.add_constructor("tag:yaml.org,2002:int", _Loader.decimal)


def _unique_keys(pairs: list[tuple[Any, Any]]) -> dict[Any, Any]:
    for key, count in Counter(key for key, _ in pairs).items():
        if count > 1:
            raise ValueError(f"duplicate key {key!r}")
    return dict(pairs)
