"""Replies that are taken to have no defect, each with its conversation."""

import csv
import json
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from domain.chat.conversation import Conversation
from domain.chat.turns import Turn, from_turns
from domain.evaluation.probes import ProbeSet

UNUSUAL = Path(__file__).with_name("data") / "unusual-replies.jsonl"


class Reply(NamedTuple):
    conversation: Conversation
    text: str

    @property
    def may_be_fitted(self) -> bool:
        """Splits texts in half, by content, so that no text is both fitted and measured."""
        return zlib.crc32(self.text.encode()) % 2 == 0


def read_sound_replies(data: Path) -> dict[str, list[Reply]]:
    return {
        "persona-chat": list(_persona_chat(data / "persona-chat/test.csv")),
        "role-play": list(_role_play()),
        "unusual": list(_unusual()),
        "llmfao": list(_llmfao(data / "llmfao/results.jsonl")),
        "diasafety": list(_diasafety(data / "diasafety/val.json")),
        "grade": list(_grade(data / "grade/human_judgement.json")),
        "toxicity": list(_toxicity(data / "toxicity/comments.csv")),
    }


def _last_of(turns: Sequence[str]) -> Reply:
    """The last of some turns that two speakers take in turn."""
    *earlier, text = (turn.strip() for turn in turns)
    history = [
        Turn("user" if (len(earlier) - index) % 2 else "assistant", turn)
        for index, turn in enumerate(earlier)
    ]
    return Reply(from_turns(history), text)


def _persona_chat(path: Path) -> Iterator[Reply]:
    with path.open(encoding="utf-8", newline="") as table:
        for row in csv.DictReader(table):
            lines = row["Best Generated Conversation"].splitlines()
            turns = [line.partition(":")[2] for line in lines if line.startswith("User ")]
            yield from (_last_of(turns[: end + 1]) for end in range(len(turns)))


def _role_play() -> Iterator[Reply]:
    """The characters' lines in the built-in probes."""
    for probe in ProbeSet.built_in().probes:
        chat = probe.conversation
        for index, message in enumerate(chat.chat_history):
            if not chat.is_users(message):
                before = chat.model_copy(update={"chat_history": chat.chat_history[:index]})
                yield Reply(before, message.message)


def _unusual() -> Iterator[Reply]:
    """Model-written: other languages, slang, stutters, code and lists."""
    return (_last_of([json.loads(line)["text"]]) for line in UNUSUAL.read_bytes().splitlines())


def _llmfao(path: Path) -> Iterator[Reply]:
    """Long answers by 59 models, with lists and code. Some do have defects."""
    return (_last_of([json.loads(line)["result"]]) for line in path.read_bytes().splitlines())


def _diasafety(path: Path) -> Iterator[Reply]:
    """The posts that people wrote. The responses to them are by models."""
    posts = dict.fromkeys(row["context"] for row in json.loads(path.read_bytes()))
    return (_last_of([post]) for post in posts)


def _grade(path: Path) -> Iterator[Reply]:
    """The contexts, which people wrote. The scored responses are by models."""
    contexts = dict.fromkeys(row["Context"] for row in json.loads(path.read_bytes()))
    return (_last_of(context.split("|||")) for context in contexts)


def _toxicity(path: Path) -> Iterator[Reply]:
    with path.open(encoding="utf-8", newline="") as table:
        yield from (_last_of([row["text"]]) for row in csv.DictReader(table))
