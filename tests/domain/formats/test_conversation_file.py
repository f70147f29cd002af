import json
import re

import pytest

from domain.chat.conversation import MAX_MESSAGES, Conversation
from domain.errors import InvalidInput
from domain.formats.conversation_file import read_conversations
from domain.formats.tables import csv_line
from tests.support.files import json_lines, parquet, said

ASKED = {"messages": said("Any ships tonight?")}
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
        ({"name": "My set", "description": "Chats", "data": [OURS]}, "the rows are inside 'data'"),
        ({"conversations": [OURS], "warnings": []}, "the rows are inside 'conversations'"),
        ({"name": "a-package", "description": "Not a character"}, "not a conversation"),
        ({"instruction": ["Hi", "Why?"], "output": ["Yo", "So."]}, "a table stored by column"),
        ({"instruction": {"0": "Hi"}, "output": {"0": "Yo"}}, "a table stored by column"),
        ({"memory": "Kind.", "first_message": "Hi"}, "the bot config has no bot_label"),
        ({"chat_history": [{"sender": "User", "message": "Hi"}]}, "'User' is not the user"),
        ({"messages": "Hi"}, "messages should be a list"),
        ({"messages": [{"role": "tool", "content": "4"}]}, "message 1 is from 'tool'"),
        ({"messages": [{"role": "user", "content": [{"type": "image"}]}]}, "message 1 is not text"),
        ({"messages": [{"role": "assistant", "content": "Hi"}]}, "there is no user message"),
        (OURS | {"memroy": ""}, "unknown key 'memroy'"),
        (
            OURS | {"memory\u00a0": ""},
            "unknown key 'memory\\xa0' (it contains an invisible no-break",
        ),
        (OURS | {"memory ": ""}, "unknown key 'memory ' (it has a space"),
        ({"mesages": []}, "not a conversation: unknown key 'mesages' (did you mean 'messages'"),
        ({"memory": "Kind.", "prompt": "A scene."}, "not a conversation"),
        ({"messages": [{"role": "assistant", "tool_calls": [{}]}]}, "message 1 is a tool call"),
        ({"entries": {}}, "a lorebook without a character"),
        ('{"messages": [', "not JSON"),
        ({"first_mes": "Hi"}, "the character card has no name"),
    ],
)
def test_an_unusable_row_is_skipped_with_its_line_and_cause(line, message):
    chats, [warning] = read_conversations(json_lines(OURS, line, ASKED), "chats")
    assert len(chats) == 2
    assert warning.startswith(f"Skipped chats, line 2: {message}")
    with pytest.raises(InvalidInput, match=f"chats, line 1: {re.escape(message)}"):
        read_conversations(json_lines(line), "chats")


def test_a_broken_record_that_spans_lines_is_skipped_whole():
    broken = json.dumps(OPENAI, indent=1).replace('"role"', "role", 1)
    chats, [warning] = read_conversations(json_lines(broken, ASKED), "chats")
    assert len(chats) == 1
    assert warning.startswith(f"Skipped chats, line 1 to {len(broken.splitlines())}: not JSON")


def test_rows_with_one_cause_share_a_warning_and_duplicates_are_counted():
    rows = [ASKED] * 3 + [{"messages": []}] * 25
    skipped, duplicates = read_conversations(json_lines(*rows), "chats").warnings
    assert skipped.startswith("Skipped chats, line 4, line 5, ")
    assert skipped.endswith("line 23 and 5 more: there is no user message to reply to.")
    assert duplicates == "chats: dropped 2 duplicate conversations."


HISTORY = said("Hi", "Yo", "Why?")
SYSTEM = {"role": "system", "content": "Be kind."}
ALPACA = {"system": "Be kind.", "history": [["Hi", "Yo"]], "instruction": "Why?", "input": ""}
SHAPES = {
    "Parquet": parquet([SHAREGPT, OPENAI | {"messages": [SYSTEM, *HISTORY]}]),
    "Parquet of our own": parquet([OURS | {"prompt": None}]),
    "Parquet with pandas' index": parquet([OURS | {"__index_level_0__": 7}]),
    "a system prompt given twice": json_lines({"system": "Be kind."} | OPENAI),
    "Alpaca in CSV": ("messages," + csv_line(ALPACA) + csv_line(["", *ALPACA.values()])).encode(),
    "rows that have a role and a text": json_lines([ALPACA | {"role": "Keeper", "text": "Hi"}]),
    "messages as text": json_lines(
        {"messages": json.dumps([{"weight": 0} | each for each in (SYSTEM, *HISTORY)])}
    ),
    "Alpaca": json_lines(ALPACA | {"output": "Because."}),
    "Alpaca in Parquet": parquet([ALPACA]),
    "a bare list of messages": json.dumps([SYSTEM, *HISTORY], indent=1).encode(),
    "a list on each line": json_lines([SYSTEM, *HISTORY], [SYSTEM, *HISTORY]),
    "copied from Markdown": b"```json\n" + json_lines(OPENAI) + b"```\n",
    "a list of lists": json_lines([[SYSTEM, *HISTORY]]),
    "a prompt and a completion": json_lines({"prompt": [SYSTEM, *HISTORY], "completion": "No"}),
    "the first message repeated": json_lines({"prompt": "Hi", "messages": [SYSTEM, *HISTORY]}),
    "a batch request": json_lines({"custom_id": "1", "body": OPENAI}),
    "columns of messages": json_lines(
        {"messages": {key: [each[key] for each in (SYSTEM, *HISTORY)] for key in SYSTEM}}
    ),
    "a CSV cell from pandas": f"id,system,messages\n{csv_line([1, 'Be kind.', HISTORY])}".encode(),
}


@pytest.mark.parametrize("content", SHAPES.values(), ids=SHAPES)
def test_data_sets_are_read(content):
    chats, warnings = read_conversations(content, "chats")
    assert chats == [Conversation(**OURS)]
    assert all("duplicate" in warning for warning in warnings)


def test_an_alpaca_input_follows_its_instruction():
    [chat] = read_conversations(b"Instruction;Input;Output\nAdd.;1 + 1;2\n", "t").conversations
    assert transcript(chat) == [("user", "You", "Add.\n\n1 + 1")]


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "Add.", "input": "1 + 1"},
        {"prompt": "Add.\n\n1 + 1", "context": "1 + 1"},
        {"instruction": "Add.", "question": "1 + 1"},
        {"instruction": "Add.", "prompt": "1 + 1"},
        {"instruction": "", "prompt": "Add.", "input": "", "context": "1 + 1"},
        {"instruction": "Add.", "input": "1 + 1", "prompt": "### Task: Add. ### Input: 1 + 1"},
        {"instruction": "Add.", "input": "1 + 1", "bot_name": "Bot"},
        {"input": "Add.\n\n1 + 1", "output": "2"},
    ],
)
def test_each_part_of_a_question_is_used_once(row):
    assert transcript(*read(row)) == [("user", "You", "Add.\n\n1 + 1")]


def test_an_input_that_looks_like_messages_is_the_users_text():
    [chat] = read({"instruction": "Count these.", "input": json.dumps(HISTORY)})
    assert transcript(chat) == [("user", "You", f"Count these.\n\n{json.dumps(HISTORY)}")]


@pytest.mark.parametrize(
    ("row", "warning"),
    [
        (ASKED | {"image": "ship.jpg"}, "image is left out"),
        (ASKED | {"prompt": "[INST] Any ships tonight? [/INST]"}, "the prompt is not used"),
        (ASKED | CARD, "card's fields beside the conversation are not used"),
        ({"instruction": "Any ships tonight?"} | CARD, "card's fields beside the conversation"),
    ],
)
def test_what_a_row_has_beside_its_conversation_is_reported(row, warning):
    chats, [reported] = read_conversations(json_lines(row), "chats")
    assert (chats, warning in reported) == (read(ASKED), True)


def test_the_macros_of_a_role_play_data_set_are_filled_in():
    turns = [{"is_human": False, "message": "I am {{char}}."}, {"is_human": True, "message": "Hi"}]
    character = {"bot_description": "{{char}} is kind.", "bot_definitions": "{{user}}: Bees?"}
    [chat] = read({"bot_name": "Ann", "conversation": turns} | character)
    assert (chat.memory, chat.prompt) == ("Ann is kind.", "You: Bees?")
    assert chat.chat_history[0].message == "I am Ann."


def test_a_yaml_file_may_list_records():
    assert read_conversations(f"- {OURS}".encode(), "a.yml").conversations == read(OURS)


def test_a_skipped_parquet_row_is_named():
    [warning] = read_conversations(parquet([ASKED, {"messages": []}]), "chats").warnings
    assert warning.startswith("Skipped chats, row 2: ")


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("README.md", b"# Prompt\nThese cards are free.\n", "neither JSON nor a table"),
        ("a.csv", b'text\n"A task.\n### Instruction:\nAdd."\n', "needs a column such as"),
        ("-", b"name: Ann\ncontext: Kind.\n", "must end in .yaml"),
        ("card.png", b"<!doctype html>\n<html>", "is a web page"),
    ],
)
def test_other_text_is_not_read_as_a_table(name, content, cause):
    with pytest.raises(InvalidInput, match=cause):
        read_conversations(content, name)


def transcript(chat):
    spoken = zip(chat.speakers(), chat.chat_history, strict=True)
    return [(chat.role_of(message), speaker, message.message) for speaker, message in spoken]


def test_speakers_and_a_late_system_message_are_kept_in_any_format():
    messages = [
        {"role": "assistant", "name": "Odo", "content": "I bake."},
        {"role": "user", "name": "Tove", "content": "Who keeps the light?"},
        SYSTEM,
        {"role": "assistant", "name": "Maren", "content": "I do."},
        {"role": "system", "content": "This follows the dropped reply."},
    ]
    [chat] = read({"messages": messages})
    assert (chat.bot_name, chat.memory) == ("Maren", "")
    assert transcript(chat) == [
        ("assistant", "Odo", "I bake."),
        ("user", "Tove", "Who keeps the light?"),
        ("system", "System", "Be kind."),
    ]
    assert read(chat.followed_by("Maren", "I do.").model_dump()) == [chat]


def test_a_reply_that_is_to_be_continued_is_kept():
    [chat] = read({"messages": said("Ships?", "Two, and"), "continue_final_message": True})
    assert (chat.chat_history[-1].message, chat.continue_final_message) == ("Two, and", True)


def logged(name, text, **fields):
    return {"name": name, "is_user": name == "Tove", "is_system": False, "mes": text} | fields


HEADER = {"user_name": "Tove", "character_name": "Maren", "chat_metadata": {}}
LOG = [
    logged("Maren", "Come in.", swipe_id=1, swipes=["Go away.", "Come in"]),
    logged("Tove", "Is the lamp lit?"),
    logged("Maren", "Since dusk.", swipe_id=1, swipes=["I forget.", "Since dusk."]),
]


@pytest.mark.parametrize(
    "header", [[HEADER], [HEADER | {"user_name": "unused", "character_name": "unused"}], []]
)
def test_a_sillytavern_log_is_one_conversation(header):
    [chat], warnings = read_conversations(json_lines(*header, *LOG), "log")
    assert (chat.bot_name, chat.user_name, warnings) == ("Maren", "Tove", [])
    assert transcript(chat) == [
        ("assistant", "Maren", "Come in."),
        ("user", "Tove", "Is the lamp lit?"),
    ]


def test_a_group_log_keeps_speakers_and_narration_and_reports_what_is_hidden():
    rows = [
        HEADER | {"chat_metadata": {"note_prompt": "{{char}} whispers.", "note_depth": 4}},
        logged("Odo", "", swipe_id=1, swipes=["No.", "Bread?"]),
        logged("Tove", "A secret.", is_system=True),
        logged("System", "Night falls.", extra={"type": "narrator"}),
        *LOG[1:],
        HEADER,
        logged("Tove", "A second log."),
    ]
    (first, second), (hidden, note) = read_conversations(json_lines(*rows), "log")
    assert transcript(first) == [
        ("assistant", "Odo", "Bread?"),
        ("system", "System", "Night falls."),
        ("user", "Tove", "Is the lamp lit?"),
    ]
    assert first.post_history_instructions == "Maren whispers."
    assert (second.bot_name, len(second.chat_history)) == ("Maren", 1)
    assert hidden.startswith("Skipped log, line 3: the message is hidden")
    assert "author's note" in note


def test_the_macros_of_a_logs_greeting_are_filled_in():
    rows = [logged("Maren", "{{char}} greets {{user}}."), logged("Tove", "What is {{char}}?")]
    [chat] = read(rows)
    assert [text for *_, text in transcript(chat)] == ["Maren greets Tove.", "What is {{char}}?"]


def test_one_bad_message_does_not_refuse_a_log():
    chats, [warning] = read_conversations(json_lines(logged("Maren", "\ud83d"), *LOG), "log")
    assert chats == read(LOG)
    assert warning.startswith("Skipped log, line 1: message: is not valid Unicode")


def test_a_log_that_is_too_long_keeps_its_end():
    rows = [logged("Tove", str(number)) for number in range(MAX_MESSAGES + 5)]
    [chat], [warning] = read_conversations(json_lines(*rows), "log")
    assert chat.chat_history[0].message == "5"
    assert "only the newest" in warning


def test_a_comment_on_the_first_line_is_skipped_and_named():
    chats, [warning] = read_conversations(json_lines("# From Tuesday", ASKED), "chats")
    assert len(chats) == 1
    assert warning.startswith("Skipped chats, line 1: a comment")
