import pytest

from domain.chat.params import GenerationParams
from domain.errors import InvalidInput
from domain.formats.spec_file import read_spec_file
from domain.submission.spec import Spec

FIELDS = {"model_name": "Café", "formatter": {"bot_template": "{message}\n", "flag": True}}
SPELLINGS = {
    "json": r'{"model_name": "Café", "formatter": {"bot_template": "{message}\n", "flag": true}}',
    "python": r"{'model_name': 'Café', 'formatter': {'bot_template': '{message}\n', 'flag': True}}",
    "page": "model_name: Café\n" + r"formatter: {'bot_template': '{message}\n', 'flag': True}",
    "yaml": "model_name: Café\nformatter:\n  flag: true\n  bot_template: |\n    {message}\n",
    "indented": '  model_name: Café\n  formatter: {bot_template: "{message}\\n", flag: true}\n',
    "inset": " model_name: Café\n formatter: {'bot_template': '{message}\\n', 'flag': True}",
}
SPELLINGS["markdown"] = f"```yaml\n{SPELLINGS['yaml']}```\n"


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_every_spelling_reads_like_the_json(spelling):
    assert read_spec_file(SPELLINGS[spelling].encode(), "spec") == FIELDS


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows_reads_the_same(encoding):
    content = SPELLINGS["yaml"].replace("\n", "\r\n").encode(encoding)
    assert read_spec_file(content, "spec") == FIELDS


def test_a_no_break_space_in_a_block_of_text_is_kept():
    assert read_spec_file("a: |\n  age:\u00a023\n".encode(), "spec") == {"a": "age:\u00a023\n"}


def test_yaml_numbers_are_not_read_as_octal_or_base_60():
    assert GenerationParams.parse(read_spec_file(b"top_k: 040", "spec")).top_k == 40
    with pytest.raises(InvalidInput, match="top_k"):
        GenerationParams.parse(read_spec_file(b"top_k: 1:30", "spec"))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "does not contain a spec"),
        (b"[1, 2]", "does not contain a spec"),
        (b'\n\n{"a": 1\n"b": 2}', "line 4"),
        (b"\n\n{'a': 1,\n'b': }", "line 4"),
        (b"\na: 1\n\tb: 2", "line 3"),
        (b"a: 1\nb: caf\xe9", "line 2: not UTF-8"),
        (b'{"a": 1, "a": 2}', "duplicate key 'a'"),
        (b"{'a': 1, 'a': 2}", "duplicate key 'a'"),
        (b'// Mine\n{"a": 1}', "a comment at line 1"),
        (b'{"a": 1 // low\n}', "a comment at line 1"),
        ("{\u201ca\u201d: 1}".encode(), "JSON quotes text with"),
        (b"a: 1\na: 2", "duplicate key 'a'"),
        (b"{'a': len('code')}", "line 1"),
        (b"a: !!python/name:len", "line 1"),
        (b"a: !!bool maybe", "neither JSON nor YAML"),
        pytest.param(b"[" * 100_000, "nested too deeply", id="deep"),
    ],
)
def test_an_unreadable_file_is_rejected_with_its_name_and_the_cause(content, message):
    with pytest.raises(InvalidInput, match=rf"^my\.spec.*{message}"):
        read_spec_file(content, "my.spec")


@pytest.mark.parametrize(
    ("form", "message"),
    [
        ('{{"a": {}}}', "nested too deeply"),
        ("{{'a': {}}}", "too many nested"),
        ("a: {}", "nested too deeply"),
    ],
    ids=["json", "python", "yaml"],
)
def test_deep_nesting_is_rejected_in_every_syntax(form, message):
    def read(value):
        return read_spec_file(form.format(value).encode(), "spec")

    assert read("[" * 31 + "1" + "]" * 31)
    assert read('"' + "[" * 1000 + '"') == {"a": "[" * 1000}
    with pytest.raises(InvalidInput, match=message):
        read("[" * 100_000 + "1" + "]" * 100_000)


@pytest.mark.parametrize(
    "text",
    [
        "model_repo:\u00a0a/b\nmodel_name: x",
        "model_name: x\nmodel_repo:\u00a0a/b",
        "model_repo:\u00a0a/b",
        "model_repo\u00a0: a/b",
        '{"model_repo\u00a0": "a/b"}',
        '{"model_repo":\u00a0"a/b"}',
        "model_repo: a/b\ngeneration_params:\n  temperature\u00a0: 1",
        "model_repo: a/b\ngeneration_params:\n  temperature:\u00a01",
        "model_repo: a/b\ngeneration_params:\n\u00a0\u00a0temperature: 1",
    ],
)
def test_a_no_break_space_is_named(text):
    with pytest.raises(InvalidInput, match="no-break space"):
        Spec.parse(read_spec_file(text.encode(), "spec"))
