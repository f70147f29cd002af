import pytest

from domain.chat.conversation import Conversation
from domain.chat.derived_formatter import derive_formatter
from domain.chat.prompt import render

TURNS = [("user", "Hi"), ("assistant", "Yo"), ("user", "Well?")]
CHAT = Conversation(
    memory="Kind.",
    prompt="A park.",
    chat_history=[{"sender": role, "message": text} for role, text in TURNS],
)
PERSONA = "Bot's Persona: Kind.\nA park."


def chatml(turns, generation_prompt):
    text = "".join(f"<|im_start|>{role}\n{content}<|im_end|>\n" for role, content in turns)
    if generation_prompt:
        text += "<|im_start|>assistant\n"
    return text


def with_a_default_system_turn(turns, generation_prompt):
    return chatml(
        turns if turns[0][0] == "system" else [("system", "Help."), *turns], generation_prompt
    )


def with_braces(turns, generation_prompt):
    text = "".join("{" + role + "}" + content + "{end}" for role, content in turns)
    if generation_prompt:
        text += "{assistant}"
    return "<s>" + text


def without_a_system_role(turns, generation_prompt):
    return None if turns[0][0] == "system" else "<bos>" + chatml(turns, generation_prompt)


@pytest.mark.parametrize(
    ("template", "persona_role"),
    [
        (chatml, "system"),
        (with_a_default_system_turn, "system"),
        (with_braces, "system"),
        (without_a_system_role, "user"),
    ],
)
def test_a_derived_formatter_renders_what_the_template_does(template, persona_role):
    expected = template([(persona_role, PERSONA), *TURNS], True)
    assert render(derive_formatter(template), CHAT) == expected


@pytest.mark.parametrize(
    "template", [lambda *_: None, lambda turns, _: turns[-1][1]], ids=["refuses", "forgets"]
)
def test_an_irregular_template_gives_no_formatter(template):
    assert derive_formatter(template) is None
