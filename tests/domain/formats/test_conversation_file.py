import json

import pytest

from domain.chat.conversation import Conversation
from domain.errors import InvalidInput
from domain.formats.conversation_file import read_conversations

TURNS = [("user", "Hi"), ("Bot", "Yo"), ("user", "Why?")]
OURS = {"memory": "Be kind.", "chat_history": [{"sender": s, "message": m} for s, m in TURNS]}
OPENAI = {
    "messages": [
        {"role": "system", "content": "Be kind."},
        {"role": "user", "content": [{"type": "text", "text": "Hi"}]},
        {"role": "assistant", "content": "Yo"},
        {"role": "user", "content": "Why?"},
        {"role": "assistant", "content": "The reply that is to be regenerated."},
    ]
}
SHAREGPT = {
    "id": "x1",
    "system": "Be kind.",
    "conversations": [{"from": "human" if s == "user" else "gpt", "value": m} for s, m in TURNS],
}
CARD = {
    "name": r"Ann\1",
    "description": "{{char}} keeps bees.",
    "personality": "Calm.",
    "scenario": "{{user}} visits <BOT>.",
    "first_mes": "Hello, {{User}}!",
}


def read(value):
    return read_conversations(json.dumps(value, indent=1).encode(), "chats").conversations


@pytest.mark.parametrize("record", [OURS, OPENAI, SHAREGPT], ids=["ours", "openai", "sharegpt"])
def test_each_shape_gives_the_conversation_up_to_the_users_last_message(record):
    lines = f"\ufeff{json.dumps(record)}\r\n\r\n{json.dumps(OURS)}".encode()
    assert read(record) == read([record]) == [Conversation(**OURS)]
    assert read_conversations(lines, "chats").conversations == [Conversation(**OURS)]


def test_a_card_gives_several_openings_for_each_greeting():
    first, *_ = found = read(CARD)
    assert (first.memory, first.prompt) == ("Ann\\1 keeps bees.\nCalm.", "User visits Ann\\1.")
    assert [turn.sender for turn in first.chat_history] == ["Ann\\1", "user"]
    assert first.chat_history[0].message == "Hello, User!"
    newer = read({"spec": "chara_card_v2", "data": CARD | {"alternate_greetings": ["Hm?"]}})
    assert (newer[:5], len(newer)) == (found, 10)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ({"name": "My set", "description": "Chats", "data": [OURS]}, "not a conversation"),
        ({"chat_history": [{"sender": "User", "message": "Hi"}]}, "'User' is not the user"),
        ({"messages": "Hi"}, "messages should be a list"),
        ({"messages": [{"role": "tool", "content": "4"}]}, "message 1 is from 'tool'"),
        ({"messages": [{"role": "user", "content": [{"type": "image"}]}]}, "message 1 is not text"),
        ({"messages": [{"role": "assistant", "content": "Hi"}]}, "there is no user message"),
        (OURS | {"memroy": ""}, "unknown key 'memroy'"),
        ({"first_mes": "Hi"}, "the character card has no name"),
    ],
)
def test_an_unreadable_file_reports_its_line_and_cause(line, message):
    with pytest.raises(InvalidInput, match=f"chats, line 2: {message}"):
        read_conversations(f"{json.dumps(OURS)}\n{json.dumps(line)}".encode(), "chats")
