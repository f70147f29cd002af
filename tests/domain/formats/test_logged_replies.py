import json

import pytest

from domain.errors import InvalidInput
from domain.formats.conversation_file import read_conversations
from domain.formats.logged_replies import read_logged_replies

ASK = {"role": "user", "content": "Hi"}
ANSWER = {"role": "assistant", "content": "Hello"}


def lines(*records):
    return "\n".join(map(json.dumps, records)).encode()


@pytest.mark.parametrize(
    "content",
    [
        lines({"messages": [{"role": "system", "content": "Be kind."}, ASK, ANSWER]}),
        lines({"messages": [ASK, ANSWER | {"name": "Maren"}]}),
        lines(
            {"conversations": [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "Hello"}]}
        ),
        lines(
            {
                "chat_history": [
                    {"sender": "user", "message": "Hi"},
                    {"sender": "Bot", "message": "Hello"},
                ]
            }
        ),
        lines({"instruction": "Hi", "output": "Hello"}),
        lines({"prompt": [ASK], "completion": [ANSWER]}),
        lines({"chosen": [ASK, ANSWER], "rejected": [ASK, ANSWER | {"content": "No"}]}),
        lines({"name": "Jo", "is_user": True, "mes": "Hi"}, {"name": "Maren", "mes": "Hello"}),
        b"prompt,response\nHi,Hello\n",
    ],
)
def test_the_reply_follows_the_conversation_that_the_other_commands_read(content):
    [logged], warnings = read_logged_replies(content, "log")
    assert (logged.reply, warnings) == ("Hello", [])
    assert [logged.conversation] == read_conversations(content, "log").conversations


def test_order_duplicates_and_empty_replies_are_kept():
    texts = ["b", "", "a", "b"]
    content = lines(*({"messages": [ASK, ANSWER | {"content": text}]} for text in texts))
    assert [each.reply for each in read_logged_replies(content, "log").replies] == texts


@pytest.mark.parametrize(
    ("messages", "before"), [([ASK, ANSWER, ASK], 1), ([ANSWER], 0), ([ASK, ANSWER, ANSWER], 2)]
)
def test_the_last_assistant_message_is_the_reply_wherever_it_stands(messages, before):
    [logged] = read_logged_replies(lines({"messages": messages}), "log").replies
    assert (logged.reply, len(logged.conversation.chat_history)) == ("Hello", before)


def test_a_record_without_a_reply_is_reported():
    content = lines({"messages": [ASK]}, {"messages": [ASK, ANSWER]})
    assert read_logged_replies(content, "log").warnings == [
        "Skipped log, line 1: there is no assistant message."
    ]


def test_a_card_is_refused():
    with pytest.raises(InvalidInput, match="a character card has no replies"):
        read_logged_replies(lines({"name": "Maren", "first_mes": "Come in."}), "card.json")
