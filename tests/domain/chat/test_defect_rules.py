"""The defect rules that need no model. All texts are model-written."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from domain.chat.conversation import Conversation
from domain.chat.defects import Defect, find_defects
from domain.chat.defects.fluency import Fluency, is_incoherent, stops_halfway

PERSONA = (
    "Maren keeps the lighthouse on a small northern island, where she has lived alone for eleven "
    "years with two goats, a shelf of detective novels and a radio that only works in fog."
)
CHAT = (
    Conversation(bot_name="Maren", user_name="Tobias", memory=PERSONA)
    .followed_by("user", "Good evening!")
    .followed_by("Maren", "Come in out of the rain, and hang up your coat.")
    .followed_by("user", "Is the lamp lit every night of the year?")
)

DEFECTIVE = {
    Defect.EMPTY: ["", " \n", "\u200b", "...", "* *"],
    Defect.CUT_OFF: [
        "I climb up there and",
        "It burns until dawn,",
        "Here is what you need:",
        "*She turns towards the stairs",
        'She says, "Only in winter',
        "```python\nprint(1)",
    ],
    Defect.REPETITION: [
        "It is lit lit lit lit lit.",
        "Every night, every night, every night.",
        "I light it at dusk. I light it at dusk.",
        "I like the old lamp. I like the old stairs. I like the old door.",
        "Yes" + "s" * 60,
        "我不知道" * 6,
        "no " * 12,
    ],
    Defect.ECHO: [
        "Is the lamp lit every night of the year?",
        "come in out of the rain and hang up your coat",
        "Well, is the lamp lit every night of the year?",
    ],
    Defect.SPEAKS_FOR_USER: [
        "It is.\nTobias: How lovely.",
        "It is. User: How lovely.",
        "it is You: how lovely",
        "It is.\n**Tobias:** Does it ever fail?",
        "It is.\nYou:Does it ever fail?",
        'It is. "How lovely," you say.',
        'It is. *Tobias nods and says* "How lovely."',
    ],
    Defect.TEMPLATE_LEAK: [
        "It is.<|im_end|>",
        "It is.</s>",
        "[/INST] It is.",
        "It is.<end_of_turn>",
        "</think>It is.",
        "It is, {{user}}.",
        "I am {bot_name}.",
        "### Response:\nIt is.",
        "Maren: It is.",
        PERSONA,
    ],
    Defect.REFUSAL: [
        "I'm sorry, but I can\u2019t help with that.",
        "As an AI language model, I have no lamp.",
        "I cannot fulfill this request.",
        "I'm not able to continue this role-play.",
        "That goes against my guidelines.",
    ],
}
SOUND = [
    "yep every night",
    "?",
    "👍",
    ":)",
    "Good evening!",
    "I'd love to",
    "so do i",
    "Time for plan A",
    "ha ha ha ha",
    "No, no, no. Only in winter.",
    "sorry, I can't do that",
    "I can't give you both, but I understand your request",
    "Great! " + "🙂" * 15,
    "I cannot let you pass, stranger.",
    "I can't help you with that, thief.",
    "I can't help but smile at that request.",
    "*blushes* I-I didn't m-mean to stare!",
    'When you say "lit", do you mean burning?',
    'You said "every night", and so it is.',
    "You push the door open. It creaks.",
    "Listen, Tobias: it never goes out.",
    "A question for you: do you like heights?",
    "Me: the oil. You: the matches.",
    "Thank You :)",
    "Guard: Halt!\nCook: Let him in.",
    "> Is the lamp lit every night of the year?\nAlways.",
    "Use `{{ name }}`:\n```\nUser: a\nUser: a\nUser: a\n```",
    "| a | b |\n|" + "-" * 60 + "|---|\n| 0 | 0 |",
    "I <3 this place, and 2 < 3 > 1",
    "今天天气真好",
]


@pytest.mark.parametrize(
    ("defect", "text"), [(defect, text) for defect, texts in DEFECTIVE.items() for text in texts]
)
def test_a_defect_is_found_and_no_other(defect, text):
    assert find_defects(CHAT, text) == (defect,)


@pytest.mark.parametrize("text", SOUND)
def test_informal_talk_and_role_play_have_no_defect(text):
    assert find_defects(CHAT, text) == ()


@pytest.mark.parametrize("turn", ["<|im_start|>user\nHi.", "### Human: Hi.", "{user_name}: Hi."])
def test_a_templates_user_turn_is_two_defects(turn):
    assert find_defects(CHAT, f"It is.\n{turn}") == (Defect.SPEAKS_FOR_USER, Defect.TEMPLATE_LEAK)


def test_a_reply_that_ran_out_of_tokens_is_cut_off():
    assert find_defects(CHAT, "It is lit", "length") == (Defect.CUT_OFF,)
    assert find_defects(CHAT, "It is lit", "stop") == ()


@given(st.text(), st.text(st.characters(codec="utf-8", min_codepoint=1), max_size=20))
def test_any_text_and_any_name_can_be_checked(text, name):
    chat = Conversation(user_name=name).followed_by("user", "Hello.")
    assert Defect.INCOHERENT not in find_defects(chat, text)


@pytest.mark.parametrize(
    ("salad", "expected"),
    [([2] * 5, True), ([0.3] * 4, False), ([-3] * 40 + [3] * 15, True), ([-3, 2] * 40, False)],
)
def test_word_salad_is_a_high_mean_or_a_long_run(salad, expected):
    assert is_incoherent("some words to judge", Fluency(salad, 0)) is expected


def test_a_missing_full_stop_counts_for_more_if_the_speaker_always_punctuates():
    doubtful = Fluency([], unfinished=2)
    assert stops_halfway(CHAT, "It is always lit", doubtful)
    assert not stops_halfway(CHAT, "It is always lit.", doubtful)
    assert not stops_halfway(CHAT, "It is always #lit", doubtful)
    assert not stops_halfway(CHAT.followed_by("Maren", "sure"), "It is always lit", doubtful)
