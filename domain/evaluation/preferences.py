"""Preference pairs for training a reward model: reading, splitting and batching."""

import hashlib
import random
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence

from domain.arena.battle import Preference
from domain.chat.formatter import Formatter
from domain.chat.prompt import render
from domain.chat.turns import from_turns
from domain.errors import InvalidInput
from domain.formats.fields import Fields
from domain.formats.file_warnings import FileWarnings
from domain.formats.pair_row import read_pair_row
from domain.formats.tables import read_table
from domain.ids import content_key
from domain.values import Input, Text

HOLD_OUT_ONE_IN = 5  # conversations
MIN_HELD_OUT = 10  # conversations
MAX_PROMPT_CHARACTERS = 4000  # kept from the end; more than a ranker reads
BATCH_TEXTS = 32


class Pair(Input):
    prompt: Text
    chosen: Text
    rejected: Text
    conversation: Text

    @classmethod
    def of(cls, prompt: str, chosen: str, rejected: str, conversation: object = None) -> "Pair":
        """Without a conversation id, pairs with the same prompt count as one conversation."""
        name = content_key("prompt", prompt) if conversation in (None, "") else str(conversation)
        texts = {"chosen": chosen.strip(), "rejected": rejected.strip(), "conversation": name}
        return cls.parse({"prompt": prompt[-MAX_PROMPT_CHARACTERS:], **texts})

    @classmethod
    def of_vote(cls, vote: Preference) -> "Pair":
        return cls.of(vote.prompt, vote.chosen, vote.rejected, vote.conversation_id)

    @property
    def held_out(self) -> bool:
        """Fixed by a hash, so that no ranker is tested on data that an earlier one trained on."""
        return hashlib.sha256(self.conversation.encode()).digest()[0] % HOLD_OUT_ONE_IN == 0

    @property
    def texts(self) -> tuple[tuple[str, str], tuple[str, str]]:
        return (self.prompt, self.chosen), (self.prompt, self.rejected)


def read_pairs(content: bytes, name: str, warnings: FileWarnings) -> list[Pair]:
    """Read `paddock export` or TRL format. A file with no usable row is an error."""
    pairs = []
    for place, row in read_table(content, name, _has_sides, warnings):
        with warnings.skipping(place):
            prompt, chosen, rejected, note = read_pair_row(Fields(row))
            text = prompt if isinstance(prompt, str) else render(Formatter(), from_turns(prompt))
            pair = Pair.of(text, chosen, rejected, Fields(row).get("conversation_id"))
            if pair.chosen == pair.rejected:
                raise InvalidInput("chosen and rejected are the same.")
            pairs.append(pair)
            if not (pair.chosen and pair.rejected):
                warnings.note(place, "one of the replies is empty.")
            if note:
                warnings.note(place, note)
    if not pairs:
        raise warnings.refusal("preference pairs")
    return pairs


def _has_sides(columns: Collection[str]) -> bool:
    return "chosen" in columns and "rejected" in columns


def split(pairs: Sequence[Pair]) -> tuple[list[Pair], list[Pair]]:
    """Split into training and test pairs.

    Many conversations open with the same prompt. If one of them is held out, that prompt is never
    trained on, and the held-out conversations that share it count as one.
    """
    conversation_by_prompt: dict[str, str] = {}
    test = []
    for pair in pairs:
        if pair.held_out:
            conversation = conversation_by_prompt.setdefault(pair.prompt, pair.conversation)
            test.append(pair.model_copy(update={"conversation": conversation}))
    train = [pair for pair in pairs if pair.prompt not in conversation_by_prompt]
    return train, test


def require_enough(pairs: Sequence[Pair], minimum: int) -> None:
    if len(pairs) < minimum:
        raise InvalidInput(
            f"Training needs {minimum:,} votes that prefer one reply, "
            f"and there are {len(pairs):,}.",
            f"Gather {minimum - len(pairs):,} more.",
        )
    train, test = split(pairs)
    held = len({pair.conversation for pair in test})
    if held < MIN_HELD_OUT:
        raise InvalidInput(
            f"Testing needs {MIN_HELD_OUT} held-out conversations, and there are {held}.",
            f"Gather votes on about {HOLD_OUT_ONE_IN * (MIN_HELD_OUT - held)} more conversations.",
        )
    if not train:
        raise InvalidInput("Every prompt is held out.", "Gather votes on more distinct prompts.")


def batches(pairs: Iterable[Pair], epochs: int) -> list[list[Pair]]:
    """Batch deterministically. A prompt's pairs stay together, so shared replies run once."""
    by_prompt = defaultdict(list)
    for pair in pairs:
        by_prompt[pair.prompt].append(pair)
    groups = list(by_prompt.values())
    found = []
    for epoch in range(epochs):
        batch: list[Pair] = []
        texts: set[tuple[str, str]] = set()
        for group in random.Random(epoch).sample(groups, len(groups)):
            for number, pair in enumerate(group):
                # Let a batch grow to twice its size before splitting a prompt's pairs.
                limit = BATCH_TEXTS if number == 0 else 2 * BATCH_TEXTS
                if len(texts) >= limit:
                    found.append(batch)
                    batch, texts = [], set()
                batch.append(pair)
                texts.update(pair.texts)
        found.append(batch)
    return found
