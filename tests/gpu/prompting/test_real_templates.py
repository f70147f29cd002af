"""Prompts from the real chat templates of about 200 models, against transformers' own."""

import re

import pytest

from domain.chat.conversation import ReplicaRequest
from domain.chat.formatter import Formatter
from domain.chat.params import GenerationParams
from domain.chat.turns import Turn, from_turns
from gpu.model.tokenizer import Tokenizer
from gpu.prompting.prompter import Prompter
from tests.support.checkpoints import config
from tests.support.real_templates import PACKAGES, real_templates
from tests.support.scripted import byte_tokenizer

pytestmark = pytest.mark.skipif(not PACKAGES.exists(), reason="needs `scripts/setup dev`")

PERSONA = Turn("system", "Maren keeps a lighthouse.")
GREETING = Turn("assistant", "Come in out of the rain.")
QUESTION = Turn("user", "Is the lamp lit?")
ANSWER = Turn("assistant", "Since dusk.")
FOLLOW_UP = Turn("user", "Any ships tonight?")
INSTRUCTION = Turn("system", "Answer in one short sentence.")
CHATS = {
    "one question": [QUESTION],
    "the user first": [PERSONA, QUESTION, ANSWER, FOLLOW_UP],
    "the character first": [PERSONA, GREETING, QUESTION, ANSWER, FOLLOW_UP],
    "the character first, without a persona": [GREETING, QUESTION],
    "two questions in a row": [PERSONA, QUESTION, FOLLOW_UP],
    "an instruction last": [PERSONA, QUESTION, ANSWER, FOLLOW_UP, INSTRUCTION],
    "a continuation": [PERSONA, QUESTION, ANSWER],
}
CONTROL_TOKEN = re.compile(r"<[^<>\s'\"{}]+>|\[/?[A-Z_]+\]")


class Model:
    """A tokenizer with one template, whose markers are all control tokens."""

    def __init__(self, folder, template):
        self.control = sorted(set(CONTROL_TOKEN.findall(template)))
        self.reference = byte_tokenizer(special=self.control, template=template)
        self.reference.save_pretrained(folder)
        config("llama").save_pretrained(folder)
        self.tokenizer = Tokenizer(folder)
        self.prompter = Prompter(self.tokenizer, None)

    def prompt(self, turns, thinking=False):
        chat = from_turns(turns).model_copy(update={"continue_final_message": turns[-1] == ANSWER})
        request = ReplicaRequest(
            conversation=chat,
            formatter=Formatter(use_chat_template=True),
            params=GenerationParams(max_input_tokens=8192, thinking=thinking),
        )
        return self.prompter.prompt(request)

    def expected(self, turns):
        """What transformers renders, or None if the template refuses, loses or moves a message."""
        try:
            text = self.reference.apply_chat_template(
                [{"role": turn.role, "content": turn.content} for turn in turns],
                tokenize=False,
                add_generation_prompt=turns[-1] != ANSWER,
                continue_final_message=turns[-1] == ANSWER,
                enable_thinking=False,
            )
        except Exception:
            return None
        return text if is_complete(text, turns) else None


def is_complete(text, turns):
    places = [text.find(turn.content) for turn in turns if turn != PERSONA]
    return all(turn.content in text for turn in turns) and places == sorted(places)


@pytest.fixture(scope="module")
def templates():
    return real_templates()


def check_every_message_is_in_its_place(model):
    """Return how many of the chats the template takes as they are."""
    compared = 0
    for turns in CHATS.values():
        prompt = model.prompt(turns)
        text = model.tokenizer.reveal(prompt.text)
        assert is_complete(text, turns), text
        assert prompt.tokens == model.reference.encode(text, add_special_tokens=False)
        if expected := model.expected(turns):
            assert text == expected
            compared += 1
    return compared


def check_typed_control_tokens_stay_text(model):
    def control_tokens(prompt):
        return [token for token in prompt.tokens if token in control]

    control = model.reference.added_tokens_decoder
    typed = "".join(["<s></s>", *model.control])
    plain = [PERSONA, QUESTION, GREETING, FOLLOW_UP]
    hostile = model.prompt([Turn(turn.role, typed) for turn in plain])
    assert control_tokens(hostile) == control_tokens(model.prompt(plain))
    assert model.tokenizer.reveal(hostile.text).count(typed) == len(plain)


def check_a_reply_has_an_end_and_starts_outside_a_thought(model):
    prompt = model.prompt([QUESTION])
    header = model.tokenizer.reveal(prompt.text).rpartition(QUESTION.content)[2]
    assert prompt.markers.turn_ends
    assert "<think>" not in (header + prompt.markers.reply_opening).rpartition("</think>")[2]


@pytest.mark.slow
def test_every_template_gives_transformers_own_prompt(templates, tmp_path, subtests):
    compared = 0
    for name, template in templates.items():
        with subtests.test(name):
            model = Model(tmp_path / name, template)
            compared += check_every_message_is_in_its_place(model)
            check_typed_control_tokens_stay_text(model)
            check_a_reply_has_an_end_and_starts_outside_a_thought(model)
    print(f"{compared} of {len(templates)} x {len(CHATS)} prompts needed no adaptation")
    assert len(templates) > 200
    assert compared > 0.75 * len(templates) * len(CHATS)


@pytest.mark.parametrize(
    ("name", "reply_opening", "turn_end", "thought_opening", "thought_end"),
    [
        ("qwen3", "", "<|im_end|>", "<think>\n", "</think>"),
        ("qwen3_5_think", "", "<|im_end|>", "", "</think>"),
        ("deepseek_r1_distill", "\n</think>\n\n", "<\uff5cUser\uff5c>", "", "</think>"),
        ("gemma4_v9", "", "<turn|>", "<|channel>thought\n", "<channel|>"),
        ("qwen3_instruct_2507_v2", "", "<|im_end|>", "<think>\n", "</think>"),
        ("glm5", "", "<|user|>", "", "</think>"),
        (
            "gptoss",
            "<|channel|>final<|message|>",
            "<|return|>",
            "<|channel|>analysis<|message|>",
            "<|end|>",
        ),
        ("Mistral v13", "", "</s>", "[THINK]", "[/THINK]"),
    ],
)
def test_the_markers_are_read_off_the_template(
    templates, tmp_path, name, reply_opening, turn_end, thought_opening, thought_end
):
    model = Model(tmp_path, templates[name])
    plain = model.prompt([QUESTION]).markers
    assert plain.reply_opening == reply_opening
    assert turn_end in plain.turn_ends
    thinking = model.prompt([QUESTION], thinking=True).markers
    assert (thinking.thought_opening, thinking.thinking.end) == (thought_opening, thought_end)


def test_mistral_nemos_format_gets_a_user_message_first_and_its_persona_last(templates, tmp_path):
    model = Model(tmp_path, templates["Mistral v3"])
    turns = [PERSONA, Turn("user", "[Start the chat.]"), GREETING, QUESTION]
    prompt = model.prompt([PERSONA, GREETING, QUESTION])
    assert model.tokenizer.reveal(prompt.text) == model.expected(turns)


def test_a_template_sees_an_earlier_thought_and_leaves_it_out(templates, tmp_path):
    model = Model(tmp_path, templates["qwen3"])
    thought = Turn("assistant", f"<think>\nHmm\n</think>\n\n{ANSWER.content}")
    prompt = model.prompt([QUESTION, thought, FOLLOW_UP])
    assert model.tokenizer.reveal(prompt.text) == model.expected([QUESTION, ANSWER, FOLLOW_UP])
