import pytest

from domain.chat.formatter import Formatter, fill
from domain.errors import InvalidInput


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        ("{bot_name}: {message}", "Bo: say {bot_name} {{twice}}"),
        ("{{message}}", "{message}"),
        ('{"role": "{bot_name}"}', '{"role": "Bo"}'),
    ],
)
def test_placeholders_are_filled_once(template, expected):
    assert fill(template, {"message": "say {bot_name} {{twice}}", "bot_name": "Bo"}) == expected


@pytest.mark.parametrize(
    ("name", "template", "message"),
    [
        ("bot_template", "{botname}: {message}", "did you mean 'bot_name'"),
        ("bot_template", "{message.title}", "unknown placeholder"),
        ("user_template", "{user_name}:", "must contain {message}"),
        ("memory_template", "{prompt}", "unknown placeholder"),
        ("response_template", "{message}", "unknown placeholder"),
    ],
)
def test_a_template_that_cannot_work_is_rejected_by_name(name, template, message):
    with pytest.raises(InvalidInput, match=f"^{name}: .*{message}"):
        Formatter.parse({name: template})


@pytest.mark.parametrize(
    ("template", "meant"),
    [
        ("{memory", "{memory}"),
        ("memory}", "{memory}"),
        ("{ memory }", "{memory}"),
        ("{{memory}}", "{memory}"),
        ("{memory} {user name}", "{user_name}"),
        ("{memory} {Bot-Name}", "{bot_name}"),
        ("{memory} {{char}}", "{bot_name}"),
        ("{memory} {{user}}", "{user_name}"),
        ('{{"memory": "{memory}"}}', None),
        ("{{{memory}}} is the memory", None),
        ("{memory} {{ user says }}", None),
    ],
)
def test_a_mistyped_placeholder_is_found(template, meant):
    problems = Formatter(memory_template=template).broken_placeholders()
    assert [text.rpartition("mean ")[2] for text in problems.values()] == (
        [f"{meant}?"] if meant else []
    )
