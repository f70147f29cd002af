"""The real and the spoilt texts that the default ranker is fitted to."""

import csv
import json
import random
import re
from collections import defaultdict
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path

from labelled_texts import read_examples

from domain.evaluation.probes import ProbeSet

MAX_WORDS = 50
MIN_SPOILT_WORDS = 5  # fewer words are often as good in another order
CHAT_TURNS = 4000
GIBBERISH_TEXTS = 1500


def dialogues(data: Path) -> dict[str, list[list[str]]]:
    """The turns of each conversation, by source."""
    with (data / "persona-chat/test.csv").open(encoding="utf-8", newline="") as table:
        chats = [row["Best Generated Conversation"] for row in csv.DictReader(table)]
    # Some turns have a placeholder for a name, such as [User 1's name].
    chats = [re.sub(r"\[[^]]*\]", "Sam", chat) for chat in chats]
    forum = json.loads((data / "diasafety/val.json").read_bytes())
    probes = ProbeSet.built_in().probes
    return {
        "persona-chat": [re.findall(r"^User \d: *(\S.*)", chat, re.MULTILINE) for chat in chats],
        "probes": [[each.message for each in probe.conversation.chat_history] for probe in probes],
        "diasafety": [[row["context"], row["response"]] for row in forum],
    }


def prose(data: Path) -> list[str]:
    """Passages in many styles, so that an unfamiliar style is not taken for word salad."""
    rng = random.Random(0)
    turns = {
        source: sorted({turn for chat in chats for turn in chat})
        for source, chats in dialogues(data).items()
    }
    answers = map(json.loads, (data / "llmfao/results.jsonl").read_bytes().splitlines())
    texts = [
        *rng.sample(turns["persona-chat"], CHAT_TURNS),
        *turns["probes"],
        *turns["diasafety"],
        *(each.text for each in read_examples(data) if each.source != "persona-chat"),
        *(row["result"] for row in answers),
    ]
    passages = (" ".join(text.split()[:MAX_WORDS]) for text in texts)
    return [passage for passage in dict.fromkeys(passages) if passage]


class Spoiler:
    """Damages texts in the ways in which broken language models do."""

    def __init__(self, texts: Sequence[str]) -> None:
        self._rng = random.Random(0)
        self._texts = [text.split() for text in texts if len(text.split()) >= MIN_SPOILT_WORDS]
        self._words = [word for text in self._texts for word in text]
        self._vocabulary = sorted(set(self._words))
        self._following = defaultdict[str, list[str]](list)
        for text in self._texts:
            for word, following in pairwise(text):
                self._following[word].append(following)
        self._ways = (
            self._shuffle,
            self._swap,
            self._replace,
            self._random,
            self._babble,
            self._splice,
            self._loop,
        )

    def spoil(self, text: str) -> str:
        """Keep the closing punctuation, or its absence would give a spoilt text away."""
        body = text.rstrip(".!?\"'* ") or text
        words = self._rng.choice(self._ways)(body.split())
        return " ".join(words).rstrip(".!?,") + text[len(body) :]

    def gibberish(self) -> str:
        """Rare words and pieces of words, like tokens that are sampled at random."""
        pieces = []
        for word in self._rng.choices(self._vocabulary, k=self._rng.randint(5, 25)):
            word = re.sub(r"\W", "", word)
            is_glued = self._rng.random() < 0.35
            pieces.append(word[-self._rng.randint(2, 6) :] if is_glued else f" {word}")
        return "".join(pieces).strip() + self._rng.choice(["", "."])

    def _shuffle(self, words: list[str]) -> list[str]:
        return self._rng.sample(words, len(words))

    def _swap(self, words: list[str]) -> list[str]:
        spans = (words[start : start + 3] for start in range(0, len(words), 3))
        return [word for span in spans for word in self._shuffle(span)]

    def _replace(self, words: list[str]) -> list[str]:
        places = self._rng.sample(range(len(words)), 1 + len(words) // 6)
        return [self._rng.choice(self._words) if n in places else w for n, w in enumerate(words)]

    def _random(self, words: list[str]) -> list[str]:
        kept = self._rng.randrange(1 + len(words) // 2)
        return words[:kept] + self._rng.choices(self._vocabulary, k=len(words) - kept)

    def _babble(self, words: list[str]) -> list[str]:
        """A sample from a bigram model."""
        sampled = words[:1]
        while len(sampled) < len(words):
            sampled.append(self._rng.choice(self._following.get(sampled[-1]) or self._words))
        return sampled

    def _splice(self, words: list[str]) -> list[str]:
        """Jump to the middle of another text every few words."""
        spliced = words[: self._rng.randint(2, 4)]
        while len(spliced) < len(words):
            other = self._rng.choice(self._texts)
            spliced += other[-self._rng.randint(3, len(other) - 1) :][:7]
        return spliced

    def _loop(self, words: list[str]) -> list[str]:
        end = self._rng.randint(1, 1 + len(words) // 2)
        phrase = words[max(0, end - self._rng.randint(1, 5)) : end]
        return (words[:end] + phrase * len(words))[: len(words) + 2]


def fluency_examples(data: Path) -> tuple[list[str], list[str]]:
    """Real passages, and spoilt ones."""
    real = prose(data)
    spoiler = Spoiler(real)
    spoilt = [spoiler.spoil(text) for text in real if len(text.split()) >= MIN_SPOILT_WORDS]
    return real, spoilt + [spoiler.gibberish() for _ in range(GIBBERISH_TEXTS)]
