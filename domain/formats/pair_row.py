"""Reads a row of preference data, in each of TRL's shapes."""

import os
import re
from contextlib import suppress
from typing import NamedTuple

from domain.chat.turns import Turn
from domain.errors import InvalidInput
from domain.formats.fields import Fields
from domain.formats.messages import MESSAGES_KEYS, holds_messages, read_turns, system_turns
from domain.formats.spec_file import read_literal

QUESTION_KEYS = ("instruction", "question", "query")
_INPUT_KEYS = ("input", "context")
_HISTORY_KEYS = ("prompt", *MESSAGES_KEYS, *_INPUT_KEYS)  # any of which may hold messages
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
    if not row.has(*_HISTORY_KEYS, *QUESTION_KEYS):
        return _split_shared_start(*replies)
    prompt = row.get("prompt")
    values = filter(None, map(row.get, ("prompt", *MESSAGES_KEYS, *_SIDES)))
    structured = any(map(holds_messages, values)) or system_turns(row) or _alpaca_history(row)
    if isinstance(prompt, str) and not structured:
        return PairRow(prompt, *replies, note="" if prompt.strip() else "the prompt is empty.")
    turns = prompt_turns(row)
    if turns[-1:] in (chosen, rejected):  # `messages` is often the chosen conversation.
        turns.pop()
    if not turns:
        raise InvalidInput("the prompt is empty.")
    if turns[-1].role == "assistant" and _history_key(row) != "prompt":
        turns += _question(row)  # The messages are only the history.
    return PairRow(system_turns(row, turns) + turns, *replies)


def prompt_turns(row: Fields) -> list[Turn]:
    """Read a prompt that is a list of messages, plain text, or Alpaca's instruction and input."""
    if key := _history_key(row):
        return read_turns(row.get(key), key)
    question = _question(row)
    return _alpaca_history(row) + question if question else []


def _history_key(row: Fields) -> str | None:
    """Beside an instruction, the input is the user's data, even if it looks like messages."""
    has_question = any(map(row.get, QUESTION_KEYS))
    keys = ("prompt", *MESSAGES_KEYS) if has_question else _HISTORY_KEYS
    return next((key for key in keys if row.get(key) and holds_messages(row.get(key))), None)


def _question(row: Fields) -> list[Turn]:
    """The user's message, from the columns of text."""
    history_key = _history_key(row)

    def texts(*keys: str) -> list[str]:
        found = (row.text(key) for key in keys if key != history_key)
        return list(dict.fromkeys(filter(str.strip, found)))

    parts = texts(*QUESTION_KEYS)
    prompt = "".join(texts("prompt"))
    inputs = texts(*_INPUT_KEYS)
    # `prompt` often repeats the other columns in some template.
    if prompt and not any(part.strip() in prompt for part in parts):
        parts.append(prompt)
        inputs = [text for text in inputs if text.strip() not in prompt]
    return [Turn("user", "\n\n".join(parts + inputs))] if parts or inputs else []


def _alpaca_history(row: Fields) -> list[Turn]:
    history = row.get("history")
    if isinstance(history, str) and history.startswith("["):  # a CSV cell
        with suppress(ValueError):
            history = read_literal(history)
    if not history:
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
    history = chosen[:-1] or rejected[:-1]
    if rejected[:-1] not in ([], history):
        raise InvalidInput(
            "chosen and rejected differ before their last message.",
            "A pair is two replies to the same conversation.",
        )
    prompt = prompt_turns(row)
    note = ""
    if _history_key(row):
        history = _merged(prompt, history)
    elif not all(any(new.content.strip() in old.content for old in history) for new in prompt):
        # TRL also ignores a text prompt here.
        note = "the prompt is not used, since chosen and rejected hold their own conversation."
    return PairRow(
        system_turns(row, history) + history, chosen[-1].content, rejected[-1].content, note
    )


def _merged(prompt: list[Turn], history: list[Turn]) -> list[Turn]:
    """Put before the history the part of the prompt that it does not repeat."""
    if prompt[-2:-1] == history[-1:]:  # `messages` is often the chosen conversation.
        prompt = prompt[:-1]
    missing = [turn for turn in prompt if turn not in history]
    if all(turn.role == "system" for turn in missing):
        return missing + history
    overlap = max(n for n in range(len(prompt) + 1) if prompt[len(prompt) - n :] == history[:n])
    return prompt + history[overlap:]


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
