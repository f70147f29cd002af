import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from domain.errors import InvalidInput
from domain.formats.spec_file import read_spec_file
from domain.nesting import MAX_DEPTH, too_deep


@settings(derandomize=True, database=None, deadline=None)
@given(st.text("[]{}()\"'\\\n"), st.integers(MAX_DEPTH - 1, MAX_DEPTH + 2))
def test_only_brackets_outside_strings_count(text, depth):
    value = text * 40
    for level in range(depth):
        value = [text, value] if level % 2 else {text: value}
    assert too_deep(json.dumps(value)) == too_deep(repr(value)) == (depth > MAX_DEPTH)


@pytest.mark.parametrize("form", ['{{"a": {}}}', "{{'a': {}}}", "a: {}"])
def test_a_spec_file_nests_no_deeper_in_any_spelling(form):
    def read(depth):
        return read_spec_file(form.format("[" * depth + "1" + "]" * depth).encode(), "spec")

    assert read(MAX_DEPTH - 1)
    with pytest.raises(InvalidInput, match="32 levels"):
        read(MAX_DEPTH)
