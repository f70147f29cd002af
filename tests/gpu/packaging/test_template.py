"""A package's chat template in transformers, against the prompts that a replica builds."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer as Backend
from tokenizers import decoders, models, pre_tokenizers, processors, trainers
from transformers import PreTrainedTokenizerFast

from domain.chat.conversation import ReplicaRequest
from domain.chat.formatter import PRESETS, Formatter
from domain.chat.params import GenerationParams
from domain.chat.prompt import render
from domain.chat.turns import Turn, from_turns
from domain.packaging.chat_template import from_formatter
from gpu.model.tokenizer import Tokenizer
from gpu.packaging.template import packaged_template
from gpu.prompting.prompter import Prompter
from tests.gpu.prompting.test_real_templates import ANSWER, CHATS, PERSONA, QUESTION, Model
from tests.support.checkpoints import config
from tests.support.real_templates import PACKAGES, real_templates
from tests.support.scripted import byte_tokenizer

JINJA = '{{{{ 7 * 7 }}}} {% endfor %} {# " \\n \r\n\t -}}}} é😀\x85\u2028'
FORMATTERS = [
    *PRESETS.values(),
    Formatter(memory_template="", prompt_template="", user_template="", response_template=""),
    Formatter(bot_template=" <b>{message}", user_template="{bot_name}, {message} {message}\n\n"),
    Formatter().map(lambda template: JINJA + template + JINJA),
]
TEXT = st.sampled_from(["", " ", "Hi.", "Ann: Hi", "{bot_name} {{ 1 }}", "Two\nlines\n"])
TURN = st.builds(
    Turn,
    st.sampled_from(["system", "user", "assistant"]),
    TEXT,
    st.sampled_from([None, "Ann", "Ben"]),
)
GROUP = [
    PERSONA,
    Turn("assistant", "Hello.", "Ann"),
    QUESTION,
    Turn("assistant", "Hi.", "Ben"),
    QUESTION,
]
NAME = st.sampled_from([None, "Ann", "Maren"])
PLAIN = byte_tokenizer()


def messages(turns):
    return [
        {key: value for key, value in turn._asdict().items() if value is not None} for turn in turns
    ]


def served_tokens(tokenizer, formatter, params, chat):
    request = ReplicaRequest(conversation=chat, formatter=formatter, params=params)
    prompt = Prompter(tokenizer, None).prompt(request)
    thinks = params.thinking and not chat.continue_final_message
    opening = prompt.markers.thought_opening if thinks else prompt.reply_start
    return prompt.encode(prompt.text + tokenizer.protect(opening))


@pytest.mark.parametrize("formatter", FORMATTERS)
@settings(max_examples=60)
@given(turns=st.lists(TURN, min_size=1, max_size=6), bot=NAME, user=NAME, scene=TEXT)
def test_a_compiled_formatter_renders_any_chat_as_the_formatter_does(
    formatter, turns, bot, user, scene
):
    chat = from_turns(turns, bot, user).model_copy(update={"prompt": scene})
    text = PLAIN.apply_chat_template(
        messages(turns),
        chat_template=from_formatter(formatter, "", ""),
        tokenize=False,
        add_generation_prompt=True,
        bot_name=bot,
        user_name=user,
        scene=scene,
    )
    assert text == render(formatter, chat)


def sentencepiece_like():
    backend = Backend(models.BPE(unk_token="<unk>"))
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    backend.decoder = decoders.Metaspace(prepend_scheme="first")
    trainer = trainers.BpeTrainer(special_tokens=["<s>", "<unk>"], show_progress=False)
    backend.train_from_iterator([" ".join(map(chr, range(10, 127))), "Bot's Persona"], trainer)
    backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    return PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>")


@pytest.mark.parametrize("make", [byte_tokenizer, sentencepiece_like])
@pytest.mark.parametrize("formatter", [Formatter(), Formatter(memory_template="<s>{memory}\n")])
def test_the_prompt_starts_with_one_bos_token_and_has_the_served_tokens(make, formatter, tmp_path):
    reference = make()
    reference.save_pretrained(tmp_path)
    config("llama").save_pretrained(tmp_path)
    tokenizer = Tokenizer(tmp_path)
    template = packaged_template(tokenizer, formatter, GenerationParams())
    turns = [PERSONA, QUESTION]
    tokens = reference.apply_chat_template(
        messages(turns), chat_template=template.source, add_generation_prompt=True
    )["input_ids"]
    assert tokens == served_tokens(tokenizer, formatter, GenerationParams(), from_turns(turns))
    assert (tokens.count(0), template.differs_when) == (1, [])


@pytest.fixture(scope="module")
def templates():
    if not PACKAGES.exists():
        pytest.skip("needs `scripts/setup dev`")
    return real_templates()


def check_repo_template(model, thinking=False):
    formatter = Formatter(use_chat_template=True)
    params = GenerationParams(max_input_tokens=8192, thinking=thinking)
    template = packaged_template(model.tokenizer, formatter, params)
    for turns in [*CHATS.values(), GROUP]:
        continues = turns[-1] == ANSWER
        chat = from_turns(turns).model_copy(update={"continue_final_message": continues})
        tokens = model.reference.apply_chat_template(
            messages(turns),
            chat_template=template.source,
            add_generation_prompt=not continues,
            continue_final_message=continues,
        )["input_ids"]
        expected = served_tokens(model.tokenizer, formatter, params, chat)
        assert model.tokenizer.decode(tokens) == model.tokenizer.decode(expected)
        assert tokens == expected
    assert template.differs_when == []


@pytest.mark.parametrize("thinking", [False, True])
@pytest.mark.parametrize("name", ["qwen3", "gemma", "gptoss", "deepseek_r1_distill", "Mistral v3"])
def test_a_repos_template_gets_paddocks_adaptations_and_reply_opening(
    templates, tmp_path, name, thinking
):
    check_repo_template(Model(tmp_path, templates[name]), thinking)


@pytest.mark.slow
def test_real_templates_are_reproduced(templates, tmp_path, subtests):
    """Every eighth, because each takes a second."""
    for name in sorted(templates)[::8]:
        with subtests.test(name):
            check_repo_template(Model(tmp_path / name, templates[name]))
