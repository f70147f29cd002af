import re
import zlib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from domain.chat.conversation import Conversation
from domain.chat.formatter import PRESETS, Formatter, fill
from domain.chat.prompt import render
from domain.errors import InvalidInput
from tests.support.prompts import fit

# No generated text contains these markers, so a prompt can be parsed back into its parts.
MARKED = Formatter(
    memory_template="[{memory}]",
    prompt_template="({prompt})",
    bot_template="B{message};",
    user_template="U{message};",
    response_template="R:",
)
LAYOUT = re.compile(r"(\[[^\]]*\])?(\([^)]*\))?((?:[BU][^;]*;)*)R:")


def merging(text):
    """Tokens that merge across the parts, as a real tokenizer's do."""
    return len(re.findall(r"\w{1,3}|\W{1,2}", text))


def erratic(text):
    """A longer text may have fewer tokens."""
    return len(text) and len(text) // 2 + zlib.crc32(text.encode()) % 4


pieces = st.sampled_from(
    ["a", "bc ", "def ghij ", "\n", "é🙂", "{", "}}", "{memory}", "{bot_name}"]
)
texts = st.lists(pieces, max_size=6).map("".join)
long_texts = st.builds(lambda text, times: f"{text} and on" * times, texts, st.integers(0, 12))
messages = st.fixed_dictionaries({"sender": st.sampled_from(["user", "Bot"]), "message": texts})
chats = st.builds(
    Conversation,
    memory=long_texts,
    prompt=texts | long_texts,
    chat_history=st.lists(messages, min_size=1, max_size=6),
)
marked = st.builds(lambda by: MARKED.model_copy(update={"truncate_by_message": by}), st.booleans())
formatters = marked | st.sampled_from([*PRESETS.values(), Formatter(memory_template="")])
counters = st.sampled_from([len, merging, erratic])
budgets = st.sampled_from(range(8, 120))


def turns_of(chat):
    return [f"{'BU'[chat.is_users(each)]}{each.message};" for each in chat.chat_history]


def split_prompt(prompt):
    memory, scene, history = LAYOUT.fullmatch(prompt).groups("")
    return memory, scene, re.findall("[^;]*;", history)


@given(formatters, chats, budgets | st.integers(0, 300), counters)
def test_the_budget_holds_and_the_response_template_stays_whole(formatter, chat, budget, count):
    response = fill(formatter.response_template, chat.names)
    if min(count(response), count(render(formatter, chat))) > budget:
        with pytest.raises(InvalidInput):
            fit(formatter, chat, budget, count)
    else:
        prompt = fit(formatter, chat, budget, count)
        assert count(prompt) <= budget
        assert prompt.endswith(response)


@given(chats, counters)
def test_what_fits_exactly_is_kept_as_it_was_typed(chat, count):
    whole = f"[{chat.memory}]({chat.prompt}){''.join(turns_of(chat))}R:"
    assert fit(MARKED, chat, count(whole), count) == whole


@given(marked, chats, budgets, counters)
def test_memory_gets_at_most_half_of_a_truncated_prompt(formatter, chat, budget, count):
    prompt = fit(formatter, chat, budget, count)
    assert prompt == render(formatter, chat) or count(split_prompt(prompt)[0]) <= budget / 2


@given(marked, chats, budgets, counters)
def test_the_newest_message_survives_whole_if_it_can_and_else_its_end(
    formatter, chat, budget, count
):
    newest, kept = turns_of(chat)[-1], split_prompt(fit(formatter, chat, budget, count))[2][-1]
    assert kept == newest or count(newest + "R:") > budget
    assert kept[0] == newest[0] and newest.endswith(kept[1:])


@given(marked, chats, budgets)
def test_memory_and_prompt_lose_their_end_and_history_its_start(formatter, chat, budget):
    memory, scene, kept = split_prompt(fit(formatter, chat, budget, len))
    assert chat.memory.startswith(memory[1:-1]) and chat.prompt.startswith(scene[1:-1])
    oldest, *rest = turns_of(chat)[-len(kept) :]
    assert kept[1:] == rest and oldest.endswith(kept[0][1:])
    if formatter.truncate_by_message and rest:
        assert kept[0] == oldest


@given(marked, chats, budgets)
def test_no_message_is_dropped_that_there_is_room_for(formatter, chat, budget):
    prompt = fit(formatter, chat, budget, len)
    dropped = turns_of(chat)[: -len(split_prompt(prompt)[2])]
    assert not dropped or len(prompt + dropped[-1]) > budget
