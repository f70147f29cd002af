import pytest
from hypothesis import given
from hypothesis import strategies as st

from domain.arena.battle import Preference
from domain.errors import InvalidInput
from domain.evaluation.preferences import read_pairs
from domain.formats.file_warnings import FileWarnings
from domain.formats.tables import csv_line, read_table
from tests.support.files import json_lines, parquet, said

HISTORY = said("Is the lamp lit?", "Since dusk.", "Any ships tonight?")
SYSTEM = {"role": "system", "content": "Be kind."}
CHOSEN = said("Two.", first="assistant")
REJECTED = said("No idea.", first="assistant")
WHOLE = {"chosen": HISTORY + CHOSEN, "rejected": HISTORY + REJECTED}
REPLIES = {"chosen": CHOSEN, "rejected": REJECTED}
TEXTS = {"chosen": "Two.", "rejected": " No idea."}
SHAPES = {
    "implicit prompt": WHOLE,
    "explicit prompt": {"prompt": HISTORY} | REPLIES,
    "replies as text": {"prompt": HISTORY} | TEXTS,
    "the first question beside the history": {"prompt": "Is the lamp lit?"} | WHOLE,
    "the prompt repeated in the history": {"prompt": HISTORY} | WHOLE,
    "a prompt that the sides go on from": {
        "prompt": HISTORY[:2],
        "chosen": HISTORY[2:] + CHOSEN,
        "rejected": HISTORY[2:] + REJECTED,
    },
    "the chosen conversation as messages": {"prompt": "Is the lamp lit?"}
    | {"messages": HISTORY + CHOSEN}
    | WHOLE,
    "the same, with only the replies": {"messages": HISTORY + CHOSEN} | TEXTS,
    "a question after its messages": {"messages": HISTORY[:2], "prompt": "Any ships tonight?"}
    | TEXTS,
    "a question after its history": {"history": HISTORY[:2], "prompt": "Any ships tonight?"}
    | TEXTS,
    "the history on one side": {"chosen": HISTORY + CHOSEN, "rejected": REJECTED},
    "a context": {"context": HISTORY} | TEXTS,
    "ShareGPT": {"conversations": HISTORY, "chosen": CHOSEN[0], "rejected": REJECTED[0]},
    "Alpaca": {
        "history": [["Is the lamp lit?", "Since dusk."]],
        "instruction": "Any ships tonight?",
    }
    | TEXTS,
}


def read(content):
    warnings = FileWarnings("f")
    pairs = read_pairs(content, "f", warnings)
    return [(pair.prompt, pair.chosen, pair.rejected) for pair in pairs], warnings.lines()


@pytest.mark.parametrize("write", [json_lines, lambda row: parquet([row])], ids=["json", "parquet"])
@pytest.mark.parametrize("row", SHAPES.values(), ids=SHAPES)
def test_each_conversational_shape_pairs_the_last_replies_with_the_whole_history(row, write):
    [(prompt, *replies)], warnings = read(write(row))
    assert prompt.endswith("You: Is the lamp lit?\nBot: Since dusk.\nYou: Any ships tonight?\nBot:")
    assert prompt.count("lamp") == 1
    assert (replies, warnings) == (["Two.", "No idea."], [])


@pytest.mark.parametrize("gap", ["\n ", " "])
def test_messages_in_csv_cells_are_read_as_messages(gap):
    row = {side: said("Is '} {' a typo?", side) for side in WHOLE}
    as_numpy = [f"[{gap.join(map(str, side))}]" for side in row.values()]
    assert read(f"chosen,rejected\n{csv_line(as_numpy)}".encode()) == read(json_lines(row))


@pytest.mark.parametrize(
    "fields", [{"system": "Be kind."}, {"prompt": [SYSTEM]}, {"prompt": [SYSTEM, HISTORY[-1]]}]
)
def test_a_system_prompt_beside_whole_conversations_counts_once(fields):
    with_system = {side: [SYSTEM, *messages] for side, messages in WHOLE.items()}
    expected = read(json_lines(with_system))
    assert read(json_lines(fields | WHOLE)) == read(json_lines(fields | with_system)) == expected


@pytest.mark.parametrize(("row", "warning"), [(",a,b", "prompt is empty"), ("p,a", "is empty")])
def test_an_empty_cell_is_reported(row, warning):
    assert warning in read(f"prompt,chosen,rejected\n{row}\n".encode())[1][0]


def test_a_system_column_becomes_the_persona():
    [(prompt, *_)], _ = read(json_lines({"system": "Be kind.", "question": "Ships?"} | TEXTS))
    assert "Be kind." in prompt
    assert prompt.endswith("You: Ships?\nBot:")


HH = "\n\nHuman: Ships?\n\nAssistant:"


@pytest.mark.parametrize(
    ("row", "pair"),
    [
        ({"prompt": "Sky:", "chosen": " blue", "rejected": " red"}, ("Sky:", "blue", "red")),
        (
            {"prompt": "JSON:", "chosen": '[{"name": "A"}]', "rejected": "A"},
            ("JSON:", '[{"name": "A"}]', "A"),
        ),
        ({"chosen": "It is blue", "rejected": "It is black"}, ("It is", "blue", "black")),
        ({"chosen": f"{HH} I see 2", "rejected": f"{HH} I see 0"}, (HH, "I see 2", "I see 0")),
    ],
)
def test_text_shapes_are_read(row, pair):
    assert read(json_lines(row))[0] == [pair]


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"prompt": "p", "chosen": "a"}, "no rejected"),
        ({"prompt": "p", "chosen": 1, "rejected": "b"}, "chosen is neither"),
        ({"prompt": "p", "chosen": "a", "rejected": "a "}, "chosen and rejected are the same"),
        ({"prompt": []} | REPLIES, "the prompt is empty"),
        ({"prompt": ["p"], "chosen": ["a"], "rejected": ["b"]}, "a table stored by column"),
        ({"chosen": "Yes", "rejected": "No"}, "no prompt"),
        (WHOLE | {"rejected": said("Other?", "No.")}, "chosen and rejected differ before"),
        (WHOLE | {"chosen": HISTORY}, "chosen does not end with the assistant's reply"),
    ],
)
def test_an_unusable_row_is_skipped_with_its_line_and_cause(row, cause):
    pairs, [warning] = read(json_lines(WHOLE, row))
    assert len(pairs) == 1
    assert warning.startswith(f"Skipped f, line 2: {cause}")
    with pytest.raises(InvalidInput, match=f"f, line 1: {cause}"):
        read(json_lines(row))


def test_pairs_keep_their_conversation_id():
    table = b"Prompt,Chosen,Rejected,conversation_id\np,a,b,7\nq,c,d,7\n"
    assert [pair.conversation for pair in read_pairs(table, "f", FileWarnings("f"))] == ["7", "7"]


@given(st.text("'=+-@\t\r\n \",aé"))
def test_any_exported_cell_reads_back_unchanged(reply):
    columns = Preference.model_fields
    export = "\ufeff" + ",".join(columns) + "\r\n" + csv_line(["You: Hi\nBot:", reply, *"abcdef"])
    [(_, row)] = read_table(export.encode(), "f", lambda columns: "chosen" in columns)
    assert row["chosen"] == reply


def test_an_apostrophe_in_another_tools_csv_is_content():
    assert read(b"prompt,chosen,rejected\np,'- a dash',b\n")[0] == [("p", "'- a dash'", "b")]
