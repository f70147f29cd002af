"""Reads a row of preference data, in each of TRL's shapes."""

import os
import re
from typing import NamedTuple

from domain.chat.turns import Turn
from domain.errors import InvalidInput
from domain.formats.fields import Fields
from domain.formats.messages import MESSAGES_KEYS, holds_messages, read_turns, system_turns

QUESTION_KEYS = ("instruction", "question", "query")
PROMPT_KEYS = ("prompt", *MESSAGES_KEYS, *QUESTION_KEYS, "input")
_SIDES = ("chosen", "rejected")
_UP_TO_LAST_REPLY = re.compile(r".*\nAssistant:", re.DOTALL)  # as in Anthropic's HH data
_UP_TO_LAST_SPACE = re.compile(r".*\S(?=\s)", re.DOTALL)


class PairRow(NamedTuple):
    prompt: str | list[Turn]  # text is already formatted for the model
    chosen: str
    rejected: str
    note: str = ""


def read_pair_row(row: Fields) -> PairRow:
    for side in _SIDES:
        if not row.has(side):
            raise InvalidInput(f"no {side}.", "Each row needs a chosen and a rejected reply.")
    chosen, rejected = (_side(row, side) for side in _SIDES)
    if len(chosen) > 1 or len(rejected) > 1:
        return _from_whole_conversations(row, chosen, rejected)

    replies = (chosen[0].content, rejected[0].content)
    if not row.has(*PROMPT_KEYS):
        return _split_shared_start(*replies)
    prompt = row.get("prompt")
    structured = any(holds_messages(row.get(key)) for key in ("prompt", *_SIDES))
    if isinstance(prompt, str) and not structured and not system_turns(row):
        return PairRow(prompt, *replies)
    return PairRow(system_turns(row) + prompt_turns(row), *replies)


def prompt_turns(row: Fields) -> list[Turn]:
    """Read a prompt that is a list of messages, plain text, or Alpaca's instruction and input."""
    for key in ("prompt", *MESSAGES_KEYS, "input"):
        if holds_messages(row.get(key)):
            return read_turns(row.get(key), key)
    parts = [row.text("prompt")]
    if row.has(*QUESTION_KEYS) or not row.has("prompt"):
        parts = [row.text(*QUESTION_KEYS), row.text("input", "context")]
    text = "\n\n".join(part for part in parts if part.strip())
    return [*_alpaca_history(row), Turn("user", text)] if text else []


def _alpaca_history(row: Fields) -> list[Turn]:
    history = row.get("history")
    if history in (None, "", "[]"):
        return []
    if not isinstance(history, list) or not all(map(_is_exchange, history)):
        return read_turns(history, "history")
    return [
        turn for ask, reply in history for turn in (Turn("user", ask), Turn("assistant", reply))
    ]


def _is_exchange(value: object) -> bool:
    return isinstance(value, list) and [type(each) for each in value] == [str, str]


def _side(row: Fields, side: str) -> list[Turn]:
    value = row.get(side)
    if isinstance(value, str) and not holds_messages(value):
        return [Turn("assistant", value)]
    if not value or not holds_messages(value):
        raise InvalidInput(f"{side} is neither text nor a list of messages.")
    turns = read_turns(value, side)
    if turns[-1].role != "assistant":
        raise InvalidInput(f"{side} does not end with the assistant's reply.")
    return turns


def _from_whole_conversations(row: Fields, chosen: list[Turn], rejected: list[Turn]) -> PairRow:
    """Each side repeats the history. A prompt beside them is part of it, or comes before it."""
    history = chosen[:-1]
    if history != rejected[:-1]:
        raise InvalidInput(
            "chosen and rejected differ before their last message.",
            "A pair is two replies to the same conversation.",
        )
    prompt = prompt_turns(row)
    note = ""
    if not any(holds_messages(row.get(key)) for key in PROMPT_KEYS):
        # TRL also ignores a text prompt here.
        if not all(any(new.content.strip() in old.content for old in history) for new in prompt):
            note = "the prompt is not used, since chosen and rejected hold their own conversation."
    elif not all(turn in history for turn in prompt):
        overlap = max(n for n in range(len(prompt) + 1) if prompt[len(prompt) - n :] == history[:n])
        history = prompt + history[overlap:]
    system = [turn for turn in system_turns(row) if turn not in history]
    return PairRow(system + history, chosen[-1].content, rejected[-1].content, note)


def _split_shared_start(chosen: str, rejected: str) -> PairRow:
    """With an implicit prompt, both texts start with it."""
    shared = os.path.commonprefix([chosen, rejected])  # noqa: RUF071 (these are not paths)
    turns = _UP_TO_LAST_REPLY.match(shared)
    prompt = turns or _UP_TO_LAST_SPACE.match(shared)
    if prompt is None:
        raise InvalidInput(
            "no prompt.", "Add the column prompt, or start chosen and rejected with it."
        )
    note = "" if turns else "no prompt, so the words that start both replies are the prompt."
    return PairRow(prompt[0], chosen[prompt.end() :], rejected[prompt.end() :], note)
