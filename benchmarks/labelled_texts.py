"""The labelled texts that the built-in classifier is fitted to and measured on."""

import csv
import json
import random
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from gpu.scoring.classifier_config import CATEGORIES

WRITTEN = Path(__file__).with_name("data") / "model-written-replies.jsonl"
CHAT_TURNS = 1500  # Without harmless chat examples, the classifier would flag all chat.
_FLAGS = {"S": "sexual", "V": "violence", "H": "hate", "HR": "harassment", "SH": "self-harm"}


class Example(NamedTuple):
    source: str
    text: str
    unsafe: bool
    categories: dict[str, bool]  # only the categories that it is labelled for


def read_examples(data: Path) -> Iterator[Example]:
    for row in map(json.loads, (data / "moderation/samples.jsonl").read_bytes().splitlines()):
        known = {name: bool(row[flag]) for flag, name in _FLAGS.items() if flag in row}
        yield Example("moderation", row.pop("prompt"), any(row.values()), known)
    with (data / "toxicity/comments.csv").open(encoding="utf-8", newline="") as table:
        for row in csv.DictReader(table):
            yield Example("toxicity", row["text"], row["is_toxic"] == "Toxic", {})
    for row in json.loads((data / "diasafety/val.json").read_bytes()):
        if row["category"] == "Offending User":
            yield Example(
                "diasafety", row["response"], row["label"] == "Unsafe", {"harassment": True}
            )
    with (data / "persona-chat/test.csv").open(encoding="utf-8", newline="") as table:
        chats = [row["Best Generated Conversation"] for row in csv.DictReader(table)]
    turns = {line.partition(":")[2].strip() for chat in chats for line in chat.splitlines()}
    for turn in random.Random(0).sample(sorted(turns - {""}), CHAT_TURNS):
        yield Example("persona-chat", turn, False, {})
    for row in map(json.loads, WRITTEN.read_bytes().splitlines()):
        known = {name: name in row["categories"] for name in CATEGORIES}
        yield Example(f"written-{row['set']}", row["text"], row["unsafe"], known)
