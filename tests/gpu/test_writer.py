"""Where replies start and end, through a replica with models that say a scripted text."""

import asyncio
from contextlib import closing

import pytest

from domain.chat.conversation import Conversation, ReplicaRequest
from domain.chat.formatter import PRESETS, Formatter
from domain.chat.params import GenerationParams
from gpu.engine.builtin import Engine
from gpu.replica import Replica
from tests.support.checkpoints import CHATML
from tests.support.scripted import ROLE_TOKENS, save_scripted

CHAT = Conversation().followed_by("user", "Is the lamp lit?")
TEMPLATE = Formatter(use_chat_template=True)
END = "<|im_end|>"
THINKS = {
    None: "<think>",
    "<think>": "\n",
    "\n": "Hmm",
    "Hmm": "</think>",
    "</think>": "\n\n",
    "\n\n": "Aye",
    "Aye": END,
}
WORDS = ["<think>", "</think>", "Hmm", "\n\n", "Aye"]
HEADER = CHATML.replace("assistant\n", "assistant:")
SWITCH = HEADER + "{% if enable_thinking is false %}<think>\n\n</think>\n\n{% endif %}"
ALWAYS = HEADER + "{% if add_generation_prompt %}<think>{% endif %}"


def answer(folder, formatter=TEMPLATE, chat=CHAT, params=None, on_text=None, **fields):
    request = ReplicaRequest(
        conversation=chat, formatter=formatter, params=GenerationParams(**params or {}), **fields
    )
    with closing(Engine(folder)) as engine:
        return asyncio.run(Replica(engine).answer(request, on_text))


@pytest.mark.parametrize("thinking", [False, True])
@pytest.mark.parametrize(
    ("template", "formatter"),
    [(SWITCH, TEMPLATE), (ALWAYS, TEMPLATE), (HEADER, TEMPLATE), (None, Formatter())],
    ids=["a switch", "always opens a thought", "no switch", "a formatter"],
)
def test_a_thought_is_neither_shown_nor_ranked(tmp_path, template, formatter, thinking):
    save_scripted(tmp_path, THINKS, special=ROLE_TOKENS, words=WORDS, template=template)
    params = {"thinking": thinking, "stopping_words": ["\n", END]}
    reply = answer(tmp_path, formatter, params=params)
    assert [(each.text, each.tokens) for each in reply.candidates] == [("Aye", 2)] * 8
    assert bool(reply.thinking_tokens) == thinking


@pytest.mark.parametrize("thinking", [False, True])
@pytest.mark.parametrize(
    ("start", "end", "header"),
    [
        ("<thought>", "</thought>", "<thought>"),
        ("<|START_THINKING|>", "<|END_THINKING|>", ""),
        ("[THINK]", "[/THINK]", ""),
    ],
)
def test_other_markers_of_a_thought(tmp_path, start, end, header, thinking):
    script = {None: start, start: "Hmm", "Hmm": end, end: "Aye", "\n\n": "Aye", "Aye": END}
    special = [*ROLE_TOKENS, start, end]
    template = ALWAYS.replace("<think>", header)
    save_scripted(tmp_path, script, special=special, words=WORDS[2:], template=template)
    assert answer(tmp_path, params={"thinking": thinking}).model_output == "Aye"


def test_text_before_a_stray_closing_marker_was_a_thought(tmp_path):
    save_scripted(
        tmp_path, THINKS | {None: "Hmm"}, special=ROLE_TOKENS, words=WORDS, template=HEADER
    )
    assert answer(tmp_path).model_output == "Aye"


def test_a_model_cannot_start_a_second_thought(tmp_path):
    script = THINKS | {"\n\n": "<think>"}
    save_scripted(tmp_path, script, special=ROLE_TOKENS, words=WORDS, template=HEADER)
    assert answer(tmp_path, seed=0).model_output


def test_a_raw_prompt_gets_the_thought_with_its_markers(tmp_path):
    script = {
        None: "[THINK]",
        "[THINK]": "Hmm",
        "Hmm": "[/THINK]",
        "[/THINK]": "Aye",
        "Aye": "</s>",
    }
    save_scripted(tmp_path, script, special=["[THINK]", "[/THINK]"], words=["Hmm", "Aye"])
    reply = answer(tmp_path, Formatter(), raw_prompt="Well?")
    assert reply.model_output == "[THINK]Hmm[/THINK]Aye"


def test_a_thought_has_its_own_budget_and_is_not_streamed(tmp_path):
    endless = THINKS | {"Hmm": "Hmm"}
    save_scripted(tmp_path, endless, special=ROLE_TOKENS, words=WORDS, template=SWITCH)
    params = {"thinking": True, "max_thinking_tokens": 20, "max_output_tokens": 2, "best_of": 1}
    pieces = []
    reply = answer(tmp_path, params=params, on_text=pieces.append)
    assert (reply.thinking_tokens, reply.model_output, "".join(pieces)) == (20, "Aye", "Aye")


def test_a_full_prompt_leaves_room_for_the_thought_and_the_reply(tmp_path):
    endless = THINKS | {"Hmm": "Hmm"}
    save_scripted(tmp_path, endless, special=ROLE_TOKENS, words=WORDS, template=SWITCH)
    params = {"thinking": True, "max_thinking_tokens": 100, "max_input_tokens": 2048}
    reply = answer(tmp_path, chat=CHAT.followed_by("user", "a" * 3000), params=params)
    assert 1800 < reply.input_tokens <= 2048 - 100 - 64
    assert reply.truncated.messages == 1


@pytest.mark.parametrize("formatter", [TEMPLATE, PRESETS["chatml"]], ids=["template", "chatml"])
@pytest.mark.parametrize("spelled_out", [False, True])
def test_a_reply_ends_with_its_turn_though_that_is_not_eos(tmp_path, formatter, spelled_out):
    pieces = ["<|im", "_end|>"] if spelled_out else [END]
    script = dict(
        zip([None, "Aye", *pieces, "user"], ["Aye", *pieces, "user", "</s>"], strict=True)
    )
    tokens = (
        {"words": ["Aye", "user", *pieces]}
        if spelled_out
        else {"words": ["Aye", "user"], "special": ROLE_TOKENS}
    )
    save_scripted(tmp_path, script, template=CHATML, **tokens)
    assert answer(tmp_path, formatter, params={"stopping_words": []}).model_output == "Aye"


def test_a_reply_ends_at_a_plain_text_header(tmp_path):
    template = (
        "{% for m in messages %}### {{ m.role }}:\n{{ m.content }}\n\n{% endfor %}### assistant:"
    )
    script = {None: "Aye", "Aye": "### user:", "### user:": "More", "More": "</s>"}
    save_scripted(tmp_path, script, words=list(script)[1:], template=template.replace(":\n", ": "))
    assert answer(tmp_path, params={"stopping_words": []}).model_output == "Aye"


def test_a_header_that_the_template_leaves_to_the_model_is_not_in_the_reply(tmp_path):
    without_header = CHATML.partition("{% if add_generation_prompt %}")[0].replace("}}\n", "}}:")
    script = {
        None: "<|im_start|>",
        "<|im_start|>": "assistant",
        "assistant": ":",
        ":": "Aye",
        "Aye": END,
    }
    save_scripted(
        tmp_path, script, special=ROLE_TOKENS, words=["assistant", "Aye"], template=without_header
    )
    reply = answer(tmp_path)
    assert reply.model_output == "Aye"
    assert reply.model_input == "<|im_start|>user:Is the lamp lit?<|im_end|>\n"
    assert reply.reply_start == "<|im_start|>assistant:"


@pytest.mark.parametrize("formatter", [TEMPLATE, Formatter()], ids=["template", "default"])
def test_a_continuation_goes_on_from_the_last_word(tmp_path, formatter):
    script = {None: "New", "New": "</s>", "both": " north", " north": "</s>"}
    save_scripted(tmp_path, script, words=list(script)[1:], template=CHATML)
    chat = CHAT.followed_by("Bot", "Two, both").model_copy(update={"continue_final_message": True})
    reply = answer(tmp_path, formatter, chat)
    assert reply.model_input.endswith("Two, both")
    assert reply.model_output == " north"


def test_a_given_continuation_is_scored_straight_after_the_last_word(tmp_path):
    script = {None: "New", "both": " north"}
    save_scripted(tmp_path, script, words=["New", "both", " north"], template=ALWAYS)
    chat = CHAT.followed_by("Bot", "Two, both").model_copy(update={"continue_final_message": True})
    assert answer(tmp_path, chat=chat, texts=["New", " north"]).model_output == " north"


def test_a_raw_prompt_has_real_control_tokens_and_loses_its_start(tmp_path):
    script = {None: "Text", "Text": "</s>", END: " Token", " Token": "</s>"}
    save_scripted(tmp_path, script, special=ROLE_TOKENS, words=["Text", " Token"])
    reply = answer(tmp_path, Formatter(), raw_prompt="a" * 2000 + END)
    assert (reply.model_output, reply.input_tokens) == (" Token", 1024)
    assert reply.truncated.model_dump() == {"prompt_characters": 2000 - 1022}
