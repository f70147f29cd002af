from hypothesis import given
from hypothesis import strategies as st

from domain.chat.formatter import Formatter, fill
from domain.errors import InvalidInput

NAMES = ("message", "bot_name", "user_name")
PIECES = ["{", "}", "{message}", "{bot_name}", "{memory}", "{0}", "{message.a}", "\\1", "%s", "é\n"]
texts = st.lists(st.sampled_from(PIECES), max_size=5).map("".join)
values = st.fixed_dictionaries(dict.fromkeys(NAMES, texts))


def escaped(text):
    return text.replace("{", "{{").replace("}", "}}")


@given(st.lists(st.tuples(texts, st.sampled_from(NAMES)), max_size=4), values)
def test_each_placeholder_is_filled_once_and_all_else_stays_text(parts, values):
    template = "".join(f"{escaped(text)}{{{name}}}" for text, name in parts)
    assert fill(template, values) == "".join(text + values[name] for text, name in parts)


@given(texts, values)
def test_any_template_is_rejected_or_shows_the_whole_message(template, values):
    try:
        Formatter.parse({"user_template": template})
    except InvalidInput as error:
        assert str(error).startswith("user_template: ")
    else:
        message = f"<{values['message']}>"
        assert not template or message in fill(template, values | {"message": message})
