import codecs
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from domain.errors import InvalidInput
from domain.formats.text import decode, json_records

RECORDS = [{"a": "[x], {"}, {"a": [1, [2]]}]
LINES = [json.dumps(record) for record in RECORDS]


@given(
    st.text(st.characters(codec="utf-8", exclude_characters="\0\r\ufeff")),
    st.sampled_from([1, 700]),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
)
def test_any_text_decodes_unchanged(text, repeats, encoding):
    assert decode((text * repeats).encode(encoding), "f") == text * repeats


def test_big_endian_utf_16_and_any_line_ending_are_read():
    content = codecs.BOM_UTF16_BE + "é\r\nb\rc\n".encode("utf-16-be")
    assert decode(content, "f") == "é\nb\nc\n"


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("a\ncafé au lait\n".encode("cp1252"), "line 2: not UTF-8"),
        ("# coding: latin-1\ncafé".encode("latin-1"), "line 2: not UTF-8"),
        ("こんにちは".encode("shift_jis"), "line 1: not UTF-8"),
        ("text".encode("utf-16-le"), "is not UTF-8"),
        ("text".encode("utf-16")[:-1], "not UTF-8"),
        ("text".encode("utf-32"), "not UTF-8"),
    ],
)
def test_other_encodings_are_rejected_and_never_guessed(content, message):
    with pytest.raises(InvalidInput, match=message):
        decode(content, "f")


@pytest.mark.parametrize(
    ("text", "lines"),
    [
        pytest.param("\n".join(LINES), [1, 2], id="JSON lines"),
        pytest.param(json.dumps(RECORDS), [1, 1], id="array"),
        pytest.param(json.dumps(RECORDS, indent=1), [2, 5], id="indented array"),
        pytest.param(f"[\n{LINES[0]},\n{LINES[1]},\n]", [2, 3], id="trailing comma"),
        pytest.param(f"{json.dumps(RECORDS[0], indent=1)}\n{LINES[1]}", [1, 4], id="indented"),
        pytest.param(f"{LINES[0]}\ufeff{LINES[1]}", [1, 1], id="concatenated lines"),
        pytest.param(f"[{LINES[0]}]\n[]\n\ufeff[{LINES[1]}]", [1, 3], id="concatenated arrays"),
    ],
)
def test_records_come_with_their_line_in_any_layout(text, lines):
    assert list(json_records(text, "rows")) == list(zip(lines, RECORDS, strict=True))


def test_json_lines_keep_their_numbers_past_blank_lines():
    content = '\ufeff{"a": 1}\r\n\r\n"one\u2028line"\r\n'.encode()
    records = json_records(decode(content, "rows"), "rows")
    assert list(records) == [(1, {"a": 1}), (3, "one\u2028line")]


def test_a_truncated_emoji_is_read():
    assert list(json_records(r'{"a": "\ud83d"}', "rows")) == [(1, {"a": "\ud83d"})]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        pytest.param("{oops", "not JSON", id="invalid"),
        pytest.param('{\n"a": 1\n"b": 2}', "line 4 column 1", id="invalid further down"),
        pytest.param("[{}, {},\n", "unmatched bracket", id="truncated array"),
        pytest.param("[" * 100_000, "unmatched bracket", id="deep array"),
        pytest.param('{"a": ' * 100_000, "nested too deeply", id="deep object"),
        pytest.param("// note\n{}", "a comment", id="comment"),
        pytest.param('{"a": 1, # note\n}', "a comment at line 2 column 10", id="inner comment"),
        pytest.param('{"a"\u00a0: 1}', "no-break space", id="no-break space"),
        pytest.param("{\u201ca\u201d: 1}", "JSON quotes text with", id="curly quotes"),
        pytest.param('{"a": 1, }', "a trailing comma", id="trailing comma"),
        pytest.param('{"a": "b\nc"}', "a line break or a tab inside quotes", id="line break"),
        pytest.param("9" * 5000, "not JSON", id="long number"),
    ],
)
def test_a_json_error_names_the_line_and_the_cause(line, cause):
    with pytest.raises(InvalidInput, match=f"rows, line 2: .*{cause}"):
        list(json_records("{}\n" + line, "rows"))
