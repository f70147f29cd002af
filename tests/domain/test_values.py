import pytest

from domain.chat.conversation import Conversation
from domain.errors import InvalidInput


def test_deeply_nested_json_is_rejected():
    with pytest.raises(InvalidInput, match="recursion limit"):
        Conversation.parse_json('{"memory": ' + "[" * 100_000)


def test_brackets_inside_strings_are_not_nesting():
    assert Conversation.parse_json('{"memory": "' + "[" * 1000 + '"}').memory == "[" * 1000
