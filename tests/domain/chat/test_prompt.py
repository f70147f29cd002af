"""A token is one character here, so that every budget can be counted by eye."""

import pytest

from domain.chat import fitting
from domain.chat.conversation import Conversation
from domain.chat.draft import Draft
from domain.chat.formatter import PRESETS, Formatter
from domain.chat.prompt import FormatterPrompt, render
from domain.chat.turns import Turn, from_turns
from domain.errors import InvalidInput
from tests.support.prompts import fit, fit_and_report

TERSE = Formatter(
    memory_template="[{memory}]",
    prompt_template="({prompt})",
    bot_template="B{message};",
    user_template="U{message};",
    response_template="B:",
)


def chat(*messages, **fields):
    history = [
        {"sender": ("user", "Bot")[n % 2], "message": text} for n, text in enumerate(messages)
    ]
    return Conversation(chat_history=history, **fields)


@pytest.mark.parametrize(
    ("preset", "expected"),
    [
        ("default", "Bot's Persona: Kind.\n####\nA park.\n<START>\nYou: Hi\nBot: Yo\nBot:"),
        (
            "chatml",
            "<|im_start|>system\nBot's Persona: Kind.<|im_end|>\n"
            "<|im_start|>system\nA park.<|im_end|>\n"
            "<|im_start|>user\nYou: Hi<|im_end|>\n"
            "<|im_start|>assistant\nBot: Yo<|im_end|>\n"
            "<|im_start|>assistant\nBot:",
        ),
    ],
)
def test_a_prompt_is_memory_prompt_history_and_response(preset, expected):
    assert render(PRESETS[preset], chat("Hi", "Yo", memory="Kind.", prompt="A park.")) == expected


@pytest.mark.parametrize(("sender", "turn"), [("user", "Ux;"), ("Ann", "Ux;"), ("Cy", "Bx;")])
def test_a_message_is_the_users_if_sent_by_user_or_by_their_name(sender, turn):
    assert render(TERSE, chat(user_name="Ann").followed_by(sender, "x")) == f"[](){turn}B:"


def test_an_empty_template_drops_its_part():
    bare = Formatter(memory_template="", prompt_template="", bot_template="")
    assert render(bare, chat("Hi", "Yo", memory="Kind.", prompt="A park.")) == "You: Hi\nBot:"


def test_braces_that_a_user_types_stay_text():
    assert render(TERSE, chat("{memory} {", memory="{bot_name}")) == "[{bot_name}]()U{memory} {;B:"


@pytest.mark.parametrize(
    ("budget", "by_message", "expected"),
    [
        (26, False, "[m](p)Uabcd;Befgh;Uijkl;B:"),
        (24, False, "[m](p)Ucd;Befgh;Uijkl;B:"),
        (24, True, "[m](p)Befgh;Uijkl;B:"),
        (22, False, "[m](p)Befgh;Uijkl;B:"),  # room for a turn, but for none of its text
        (14, False, "[m](p)Uijkl;B:"),
        (6, True, "Ukl;B:"),
    ],
)
def test_the_oldest_history_is_dropped_first(budget, by_message, expected):
    formatter = TERSE.model_copy(update={"truncate_by_message": by_message})
    conversation = chat("abcd", "efgh", "ijkl", memory="m", prompt="p")
    assert fit(formatter, conversation, budget, len) == expected


def test_a_persona_longer_than_the_budget_gets_half_of_it():
    conversation = chat("new", memory="0123456789" * 9, prompt="p")
    assert fit(TERSE, conversation, 20, len) == "[01234567](p)Unew;B:"


def test_the_prompts_end_is_trimmed_so_that_the_newest_message_fits():
    conversation = chat("old", "new", memory="m", prompt="0123456789" * 9)
    assert fit(TERSE, conversation, 16, len) == "[m](0123)Bnew;B:"


def test_no_budget_is_exceeded_and_the_response_template_stays_whole():
    conversation = chat("one", "two " * 9, "three", memory="m" * 30, prompt="p" * 30)
    for budget in range(2, 130):
        prompt = fit(TERSE, conversation, budget, len)
        assert len(prompt) <= budget
        assert prompt.endswith("Uthree;B:" if budget >= 9 else "B:")


def test_a_response_template_longer_than_the_budget_is_rejected():
    with pytest.raises(InvalidInput, match="max_input_tokens"):
        fit(TERSE, chat("Hi"), 1, len)


@pytest.mark.parametrize(
    ("budget", "lost"),
    [
        (26, {}),
        (24, {"message_characters": 2}),
        (14, {"messages": 2}),
        (
            6,
            {
                "messages": 2,
                "message_characters": 2,
                "memory_characters": 1,
                "prompt_characters": 1,
            },
        ),
    ],
)
def test_what_was_truncated_is_reported(budget, lost):
    conversation = chat("abcd", "efgh", "ijkl", memory="m", prompt="p")
    _, truncated = fit_and_report(TERSE, conversation, budget)
    assert truncated.model_dump() == lost
    assert bool(truncated) == bool(lost)


@pytest.mark.parametrize(
    ("preset", "ending"),
    [
        ("default", "You: Hi\nSystem: Be brief.\nBot:"),
        ("chatml", "<|im_start|>system\nBe brief.<|im_end|>\n<|im_start|>assistant\nBot:"),
    ],
)
def test_a_system_message_after_the_history_stays_there(preset, ending):
    turns = [Turn("system", "Kind."), Turn("user", "Hi"), Turn("system", "Be brief.")]
    assert render(PRESETS[preset], from_turns(turns)).endswith(ending)


@pytest.mark.parametrize(
    ("budget", "expected"),
    [(20, "[0123]Unew;Ubrief;B:"), (14, "Unew;Ubrief;B:"), (10, "Uew;Ubr;B:")],
)
def test_a_system_message_after_the_history_outlasts_the_persona(budget, expected):
    conversation = chat(
        "old", "older", "new", memory="0123456789", post_history_instructions="brief"
    )
    assert fit(TERSE, conversation, budget, len) == expected


def test_an_instruction_stays_before_a_message_that_is_continued():
    conversation = chat("Hi", "Yo", post_history_instructions="brief", continue_final_message=True)
    assert render(TERSE, conversation) == "[]()UHi;Ubrief;BYo"
    assert fit(TERSE, conversation, 10, len) == "Ubrief;BYo"


def test_only_the_characters_message_can_be_continued():
    with pytest.raises(InvalidInput, match="last message is not the character's"):
        render(TERSE, chat("Hi", continue_final_message=True))


@pytest.mark.parametrize(
    ("senders", "speakers"),
    [
        (["Maren", "Odo", "user"], ["Maren", "Odo", "You"]),
        (["Maren", "bot", "user"], ["Ada", "Ada", "You"]),  # one character, under any name
    ],
)
def test_several_characters_each_keep_their_name(senders, speakers):
    history = [{"sender": sender, "message": "x"} for sender in senders]
    prompt = render(Formatter(), Conversation(chat_history=history, bot_name="Ada"))
    assert prompt.endswith("".join(f"{speaker}: x\n" for speaker in speakers) + "Ada:")


@pytest.mark.parametrize(
    ("nudge", "speaker"),
    [
        ("Be brief.", "Odo"),
        ("[Write the next reply only as Ilse.]", "Ilse"),
        ("[Write the next reply only as Maren Voss.]", "Maren_Voss"),
    ],
)
def test_in_a_group_the_one_who_is_called_on_replies(nudge, speaker):
    said = [Turn("assistant", "Hi", name) for name in ("Maren_Voss", "Odo")]
    assert from_turns([*said, Turn("system", nudge)]).bot_name == speaker


def test_a_formatter_without_names_gets_a_third_partys_name_in_the_text():
    said = [Turn("assistant", "Hi", name) for name in ("Assistant", "Odo")]
    assert render(TERSE, from_turns(said)) == "[]()BAssistant: Hi;BHi;B:"


def test_history_far_beyond_the_budget_is_never_rendered():
    sizes = []

    class Recorded(FormatterPrompt):
        def render(self, draft):
            sizes.append(len(draft.lines))
            return super().render(draft)

    long = chat(*["12345678"] * 2000)
    _, lost = fitting.fit(Recorded(TERSE, long), Draft.of(long), 1006, len)
    assert (lost.messages, max(sizes)) == (1900, 128)
