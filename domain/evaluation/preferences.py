"""Pairs of replies of which people preferred one: what a reward model learns from."""

import hashlib
import random
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

from domain.arena.battle import Preference
from domain.chat.conversation import Conversation, Message
from domain.chat.formatter import Formatter
from domain.chat.prompt import render
from domain.errors import InvalidInput
from domain.formats.tables import read_table
from domain.ids import content_key
from domain.values import Input, Text

HELD_OUT = 5  # One conversation in so many.
MIN_HELD_OUT = 10  # conversations
PROMPT_CHARACTERS = 4000  # from the end, which is more than a ranker reads
BATCH_TEXTS = 32
_COLUMNS = ("prompt", "chosen", "rejected")


class Pair(Input):
    prompt: Text
    chosen: Text
    rejected: Text
    conversation: Text

    @classmethod
    def of(cls, prompt: str, chosen: str, rejected: str, conversation: object = None) -> "Pair":
        """Without a conversation's id, pairs with the same prompt are one conversation."""
        name = content_key("prompt", prompt) if conversation in (None, "") else str(conversation)
        texts = {"chosen": chosen.strip(), "rejected": rejected.strip(), "conversation": name}
        return cls.parse({"prompt": prompt[-PROMPT_CHARACTERS:], **texts})

    @classmethod
    def of_vote(cls, vote: Preference) -> "Pair":
        return cls.of(vote.prompt, vote.chosen, vote.rejected, vote.conversation_id)

    @property
    def held_out(self) -> bool:
        """For good, so that no earlier ranker has been trained on what a later one is tested on."""
        return hashlib.sha256(self.conversation.encode()).digest()[0] % HELD_OUT == 0

    @property
    def texts(self) -> tuple[tuple[str, str], tuple[str, str]]:
        return (self.prompt, self.chosen), (self.prompt, self.rejected)


def read_pairs(content: bytes, name: str) -> list[Pair]:
    """A file as `paddock export` writes it, or as TRL takes it. Equal replies teach nothing."""
    pairs = []
    for line, row in read_table(content, name, lambda columns: set(_COLUMNS) <= set(columns)):
        try:
            if missing := [column for column in _COLUMNS if row.get(column) is None]:
                raise InvalidInput(f"no {missing[0]}.", f"Each row needs {', '.join(_COLUMNS)}.")
            prompt, chosen, rejected = (_text(row[column], column) for column in _COLUMNS)
            pairs.append(Pair.of(prompt, chosen, rejected, row.get("conversationid")))
        except InvalidInput as error:
            raise InvalidInput(f"{name}, line {line}: {error.cause}", error.remedy) from None
    return [pair for pair in pairs if pair.chosen != pair.rejected]


def split(pairs: Sequence[Pair]) -> tuple[list[Pair], list[Pair]]:
    """To train on, and to test on. Many conversations open alike: such a prompt is only tested
    on, and those conversations count as one."""
    first: dict[str, str] = {}
    held = [
        pair.model_copy(update={"conversation": first.setdefault(pair.prompt, pair.conversation)})
        for pair in pairs
        if pair.held_out
    ]
    return [pair for pair in pairs if not pair.held_out and pair.prompt not in first], held


def require_enough(pairs: Sequence[Pair], least: int) -> None:
    if len(pairs) < least:
        raise InvalidInput(
            f"Training needs {least:,} votes that prefer one reply, and there are {len(pairs):,}.",
            f"Gather {least - len(pairs):,} more.",
        )
    rest, tested = split(pairs)
    if (held := len({pair.conversation for pair in tested})) < MIN_HELD_OUT:
        raise InvalidInput(
            f"Testing needs {MIN_HELD_OUT} held-out conversations, and there are {held}.",
            f"Gather votes on about {HELD_OUT * (MIN_HELD_OUT - held)} more conversations.",
        )
    if not rest:
        raise InvalidInput("Every prompt is held out.", "Gather votes on more different prompts.")


def batches(pairs: Iterable[Pair], epochs: int) -> list[list[Pair]]:
    """The same every time. Pairs of one prompt stay together, so a shared reply is read once."""
    by_prompt = defaultdict(list)
    for pair in pairs:
        by_prompt[pair.prompt].append(pair)
    groups, found = list(by_prompt.values()), []
    for epoch in range(epochs):
        batch: list[Pair] = []
        texts: set[tuple[str, str]] = set()
        for group in random.Random(epoch).sample(groups, len(groups)):
            for number, pair in enumerate(group):
                if len(texts) >= (2 * BATCH_TEXTS if number else BATCH_TEXTS):
                    found.append(batch)
                    batch, texts = [], set()
                batch.append(pair)
                texts.update(pair.texts)
        found.append(batch)
    return found


def _text(value: Any, column: str) -> str:
    if isinstance(value, str):
        return value
    turns: list[Any] = value if isinstance(value, list) and value else [None]
    if not all(isinstance(turn, dict) and isinstance(turn.get("content"), str) for turn in turns):
        raise InvalidInput(f"{column} is neither text nor a list of messages.")
    if column != "prompt":
        return str(turns[-1]["content"])
    said = [turn for turn in turns if turn.get("role") != "system"]
    history = (
        Message.parse(
            {"sender": "user" if t.get("role") == "user" else "Bot", "message": t["content"]}
        )
        for t in said
    )
    memory = "\n".join(turn["content"] for turn in turns if turn not in said)
    return render(
        Formatter(), Conversation.parse({"memory": memory, "chat_history": tuple(history)})
    )
