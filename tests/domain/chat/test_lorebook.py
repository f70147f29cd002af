import pytest

from domain.chat.lorebook import Lorebook
from domain.errors import InvalidInput


def lore(messages, *entries, **settings):
    return Lorebook.parse({"entries": entries, **settings}).lore(messages)


@pytest.mark.parametrize(
    ("entry", "text", "active"),
    [
        ({"keys": ["rain"]}, "RAIN again", True),
        ({"keys": ["rain"]}, "sun", False),
        ({"keys": [""]}, "sun", False),
        ({"constant": True}, "sun", True),
        ({"keys": ["Rain"], "case_sensitive": True}, "rain", False),
        ({"keys": ["Rain"], "case_sensitive": True}, "Rain", True),
        ({"keys": ["rain"]}, "a train", True),
        ({"keys": ["rain"], "whole_words": True}, "a train", False),
        ({"keys": ["rain"], "whole_words": True}, "a train in the *rain*", True),
        ({"keys": ["灯台"], "whole_words": True}, "あの灯台へ", True),
        ({"keys": ["c++"], "whole_words": True}, "I like C++.", True),
        ({"keys": ["a.c"]}, "abc", False),
        ({"keys": ["/drag(on|oon)s?/i"]}, "DRAGOONS", True),
        ({"keys": ["/dragon/"]}, "DRAGON", False),
        ({"keys": [r"/(?<!no )\d{4}/g"]}, "in 1888", True),
    ],
)
def test_which_text_activates_an_entry(entry, text, active):
    assert lore([text], entry | {"content": "Fact."}) == ("Fact." if active else "")


@pytest.mark.parametrize(
    ("logic", "expected"),
    [("any", [0, 1, 1]), ("all", [0, 0, 1]), ("none", [1, 0, 0]), ("not_all", [1, 1, 0])],
)
def test_secondary_keys_narrow_a_match(logic, expected):
    entry = {"keys": ["k"], "secondary_keys": ["x", "y"], "secondary_logic": logic, "content": "F"}
    assert [len(lore([text], entry)) for text in ("k", "k x", "k x y")] == expected
    assert lore(["x y"], entry) == ""


@pytest.mark.parametrize(
    ("book", "own", "active"), [(None, None, 1), (2, None, 0), (3, None, 1), (1, 9, 1), (9, 0, 0)]
)
def test_only_the_newest_messages_are_scanned(book, own, active):
    entry = {"keys": ["rain"], "content": "F", "scan_depth": own}
    assert len(lore(["rain", "b", "c"], entry, scan_depth=book)) == active


def test_entries_activate_each_other_only_where_allowed():
    ship = {"keys": ["ship"], "content": "The ship fears the storm."}
    storm = {"keys": ["storm"], "content": "The storm sinks any ship."}
    both = f"{ship['content']}\n{storm['content']}"
    assert lore(["storm"], ship, storm, recursive=True) == both
    assert lore(["storm"], ship, storm) == storm["content"]
    for entries in (
        (ship | {"exclude_recursion": True}, storm),
        (ship, storm | {"prevent_recursion": True}),
    ):
        assert lore(["storm"], *entries, recursive=True) == storm["content"]


def test_a_regex_that_backtracks_without_end_is_stopped(caplog):
    runaway = {"keys": ["/^(a|aa)+$/"], "content": "Never."}
    assert lore(["a" * 200 + "!"], runaway, {"keys": ["!"], "content": "Still."}) == "Still."
    assert "timed out" in caplog.text


@pytest.mark.parametrize(
    ("key", "cause"),
    [
        ("/(a/", "invalid"),
        ("/((a{999}){999}){999}/", "too complex"),
        ("/" + "(" * 40 + "a" + ")+" * 40 + "/", "too complex"),
        ("/(?R)/", "too complex"),
    ],
)
def test_a_regex_that_cannot_be_compiled_safely_is_refused(key, cause):
    with pytest.raises(InvalidInput, match=cause):
        lore([], {"keys": [key], "content": "F"})
