"""Chooses a package's chat template, and checks it against the prompts that a replica builds."""

from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from domain.chat.adaptations import ChatMessage, adapted
from domain.chat.conversation import ReplicaRequest
from domain.chat.formatter import Formatter
from domain.chat.markers import Markers
from domain.chat.params import MAX_INPUT_TOKENS, GenerationParams
from domain.chat.repo_template import ROLES, RepoTemplate, TemplateRefusal
from domain.chat.turns import Turn, from_turns
from domain.errors import InvalidInput, UnusableModel
from domain.packaging.adaptations import Example
from domain.packaging.chat_template import around_repo_template, from_formatter
from gpu.model.tokenizer import Tokenizer
from gpu.prompting.jinja import run_template
from gpu.prompting.prompter import Prompter

# Sample chats, as a letter for each message's role. A capital is an empty message.
_HISTORIES = {
    "the user speaks first": ["u", "uau"],
    "the character speaks first": ["au", "auau"],
    "a role speaks twice in a row": ["uu", "uauu", "uaau", "aau", "auu", "aa", "uaa", "auaa"],
    "the character spoke last": ["a", "ua", "aua"],
    "a system message follows the start": [
        "us",
        "uaus",
        "uasu",
        "usau",
        "as",
        "aus",
        "ausau",
        "asu",
    ],
    "a message is empty": ["uaU", "uAu", "aU", "Au"],
    "nobody has spoken yet": [""],
}


class PackagedTemplate(NamedTuple):
    source: str
    markers: Markers
    differs_when: list[str]  # keys of `_HISTORIES`
    adapts: bool  # whether a repo's template needs some chats to be changed


class _Sample(NamedTuple):
    kind: str
    turns: list[Turn]
    tokens: list[int]  # all that the model reads before it writes
    markers: Markers


def packaged_template(
    tokenizer: Tokenizer, formatter: Formatter, params: GenerationParams
) -> PackagedTemplate:
    samples = list(_samples(tokenizer, formatter, params))
    if not samples:
        raise UnusableModel("The submission's formatter cannot render a chat.")
    markers = samples[0].markers
    opening = markers.thought_opening if params.thinking else markers.reply_opening
    examples: list[Example] = []
    if formatter.use_chat_template:
        source = tokenizer.chat_template or ""
        jinja = partial(run_template, source, tokenizer.named_tokens)
        template = RepoTemplate(jinja, params.thinking)
        examples = [_example(template, sample.turns) for sample in samples]
        candidates = [around_repo_template(source, examples, params.thinking, opening)]
    else:
        # Only a template can add the BOS token. After one, SentencePiece omits the space that it
        # puts before a text's first word, so the template may have to write that too.
        bos = tokenizer.decode(tokenizer.prefix_ids)
        starts = dict.fromkeys(["", bos, f"{bos} "])
        candidates = [from_formatter(formatter, start, opening) for start in starts]

    missed = {
        source: [sample.kind for sample in samples if not _reproduces(tokenizer, source, sample)]
        for source in candidates
    }
    best = min(candidates, key=lambda source: len(missed[source]))
    adapts = any(chat != served for chat, served in examples)
    return PackagedTemplate(best, markers, list(dict.fromkeys(missed[best])), adapts)


def _samples(
    tokenizer: Tokenizer, formatter: Formatter, params: GenerationParams
) -> Iterator[_Sample]:
    prompter = Prompter(tokenizer, None)
    untruncated = params.model_copy(update={"max_input_tokens": MAX_INPUT_TOKENS})
    for kind, histories in _HISTORIES.items():
        for shape in filter(None, (*histories, *(f"s{each}" for each in histories))):
            turns = [
                Turn(ROLES[letter.lower()], f"Message {number}." if letter.islower() else "")
                for number, letter in enumerate(shape)
            ]
            chat = from_turns(turns)
            request = ReplicaRequest(conversation=chat, params=untruncated, formatter=formatter)
            with suppress(InvalidInput):  # The replica refuses such a chat too.
                prompt = prompter.prompt(request)
                opening = prompt.markers.thought_opening if params.thinking else prompt.reply_start
                tokens = prompt.encode(prompt.text + tokenizer.protect(opening))
                yield _Sample(kind, turns, tokens, prompt.markers)


def _example(template: RepoTemplate, turns: list[Turn]) -> Example:
    chat = [ChatMessage(turn.role, turn.content) for turn in turns]
    return chat, adapted(chat, template.adaptations(chat, "reply"))


def _reproduces(tokenizer: Tokenizer, source: str, sample: _Sample) -> bool:
    messages = [ChatMessage(turn.role, turn.content).as_json() for turn in sample.turns]
    try:
        text = run_template(source, tokenizer.named_tokens, messages, add_generation_prompt=True)
    except TemplateRefusal:
        return False
    return tokenizer.encode(tokenizer.protect(text)) == sample.tokens
