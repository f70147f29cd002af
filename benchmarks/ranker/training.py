"""Fits the default ranker: a fluency head, a relevance head, and then the features' weights."""

import json
import random
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import permutations
from pathlib import Path
from typing import NamedTuple, TypeVar

import numpy as np
import torch
from harness import note
from safetensors.torch import save_file
from sklearn.linear_model import LogisticRegression
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits, softplus

from blocks import own_models
from domain.chat.conversation import Conversation, Message
from domain.deployment.own_models import OWN_MODELS
from domain.evaluation.default_ranker import ENCODER
from gpu.scoring.default_ranker import MESSAGE_TOKENS, DefaultRanker
from gpu.scoring.ranker_network import (
    VOCABULARY,
    Features,
    FluencyHead,
    RankerNetwork,
    RelevanceHead,
)
from gpu.scoring.text_encoder import EncodedText, TextEncoder
from ranker.texts import MIN_SPOILT_WORDS, Spoiler, dialogues, fluency_examples, prose

T = TypeVar("T")

GRADED = Path(__file__).parents[1] / "data" / "model-graded-replies.jsonl"
FLUENCY_EPOCHS = 4
RELEVANCE_EPOCHS = 2  # More would learn the training data's topics.
REPEATS = {"persona-chat": 1, "probes": 2, "diasafety": 2}  # The small sources are more varied.
SPOILT_GRADE = 0  # below every grade in the file


class Exchange(NamedTuple):
    previous: EncodedText
    last: EncodedText
    reply: EncodedText


class Graded(NamedTuple):
    conversation: Conversation
    grades: dict[str, int]  # by reply


class Encodings:
    """The frozen encoder's output for each text. It takes most of the time, so it can be cached."""

    def __init__(self, folder: Path, cache: Path | None) -> None:
        self._encoder = TextEncoder(folder)
        self._cache = cache
        self._known = torch.load(cache) if cache and cache.exists() else {}

    def of(self, texts: Iterable[str], limit: int = 0) -> dict[str, EncodedText]:
        """With `limit`, encode only that many tokens from the end of each text."""
        rows = {text: tuple(self._encoder.tokenize(text)[-limit:]) for text in texts}
        missing = sorted(set(rows.values()) - set(self._known), key=len)
        for start in range(0, len(missing), 1000):
            note(f"encoding {start:,} of {len(missing):,} texts")
            for each in self._encoder.encode([list(row) for row in missing[start : start + 1000]]):
                self._known[tuple(each.tokens)] = each.states.half(), each.style, each.meaning
        if missing and self._cache:
            torch.save(self._known, self._cache)
        return {text: EncodedText(list(row), *self._known[row]) for text, row in rows.items()}


def train(
    head: nn.Module, batches: Sequence[T], loss_of: Callable[[T], Tensor], rate: float
) -> None:
    optimizer = torch.optim.AdamW(head.parameters(), rate, weight_decay=0.05)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, rate, len(batches), pct_start=0.05)
    head.train()
    losses = []
    for batch in batches:
        loss = loss_of(batch)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
        losses.append(loss.item())
    head.eval()
    note(f"{type(head).__name__}: final loss {np.mean(losses[-100:]):.3f}")


def chunks(items: Sequence[T], size: int) -> list[Sequence[T]]:
    return [items[start : start + size] for start in range(0, len(items), size)]


def shuffled(items: Sequence[T]) -> list[T]:
    return random.sample(items, len(items))


def fit_fluency(head: FluencyHead, examples: Sequence[tuple[EncodedText, bool]]) -> None:
    def loss_of(batch: Sequence[tuple[EncodedText, bool]]) -> Tensor:
        texts, real = zip(*batch, strict=True)
        return binary_cross_entropy_with_logits(head(texts), torch.tensor(real).float())

    batches = []
    for _ in range(FLUENCY_EPOCHS):
        by_length = sorted(shuffled(examples), key=lambda example: len(example[0].tokens))
        batches += shuffled(chunks(by_length, 64))
    train(head, batches, loss_of, 2e-3)


def relevance_logits(head: RelevanceHead, batch: Sequence[Exchange]) -> Tensor:
    previous, last, replies = zip(*batch, strict=True)
    logits: Tensor = head(last, previous, replies)
    return logits


def fit_relevance(head: RelevanceHead, sources: Sequence[Sequence[Exchange]]) -> None:
    """The negatives are the batch's other replies, from the same source, so style is no clue."""

    def loss_of(batch: Sequence[Exchange]) -> Tensor:
        logits = relevance_logits(head, batch)
        others = ~torch.eye(len(batch), dtype=torch.bool)
        return softplus(-logits.diagonal()).mean() + softplus(logits[others]).mean()

    batches = []
    for _ in range(RELEVANCE_EPOCHS):
        epoch = [batch for source in sources for batch in chunks(shuffled(source), 128)]
        batches += shuffled([batch for batch in epoch if len(batch) > 1])
    train(head, batches, loss_of, 1e-2)


def exchanges(chats: Sequence[Sequence[str]], encodings: Encodings) -> list[Exchange]:
    encoded = encodings.of(["", *(turn for chat in chats for turn in chat)], MESSAGE_TOKENS)
    return [
        Exchange(*(encoded[turn] for turn in turns))
        for chat in chats
        for turns in zip(["", *chat], chat, chat[1:], strict=False)
    ]


def surprisal(texts: Iterable[EncodedText]) -> Tensor:
    tokens = torch.tensor([token for text in texts for token in text.tokens])
    counts = tokens.bincount(minlength=VOCABULARY) + 1
    return -(counts / counts.sum()).log()


def graded_replies(spoiler: Spoiler) -> Iterator[Graded]:
    """The graded replies to each conversation, and a spoilt copy of the best."""
    for row in map(json.loads, GRADED.read_bytes().splitlines()):
        count = len(row["history"])
        history = [
            Message(sender="user" if (count - number) % 2 else "bot", message=text)
            for number, text in enumerate(row["history"])
        ]
        grades = {text: grade for grade, text in row["replies"]}
        best = row["replies"][0][1]
        if len(best.split()) >= MIN_SPOILT_WORDS:
            grades.setdefault(spoiler.spoil(best), SPOILT_GRADE)
        yield Graded(Conversation(memory=row["memory"], chat_history=tuple(history)), grades)


def differences(ranker: DefaultRanker, graded: Graded) -> Tensor:
    """For each pair of replies, the features of the better minus those of the worse."""
    features = torch.tensor(ranker.features(graded.conversation, list(graded.grades)))
    pairs = permutations(zip(graded.grades.values(), features, strict=True), 2)
    return torch.stack([one - other for (high, one), (low, other) in pairs if high > low])


def fit_weights(pairs: Tensor) -> Tensor:
    """Bradley-Terry: a logistic regression on the differences, in both orders."""
    labels = [True] * len(pairs) + [False] * len(pairs)
    model = LogisticRegression(fit_intercept=False).fit(torch.cat([pairs, -pairs]).numpy(), labels)
    return torch.tensor(model.coef_[0]).float()


def fit(data: Path, out: Path, cache: Path | None) -> None:
    random.seed(0)
    torch.manual_seed(0)
    torch.set_flush_denormal(True)  # They are slow.
    folder = own_models.fetch(OWN_MODELS[ENCODER], None, lambda _: None)
    encodings = Encodings(folder, cache)
    network = RankerNetwork()

    real, spoilt = (encodings.of(texts).values() for texts in fluency_examples(data))
    labelled = [(text, True) for text in real] + [(text, False) for text in spoilt]
    fit_fluency(network.fluency, [example for example in labelled if example[0].tokens])
    sources = [
        exchanges(chats, encodings) * REPEATS[name] for name, chats in dialogues(data).items()
    ]
    fit_relevance(network.relevance, sources)
    network.surprisal = surprisal(real)
    network.half().float()  # as they are stored

    ranker = DefaultRanker(folder, network)
    pairs = [differences(ranker, each) for each in graded_replies(Spoiler(prose(data)))]
    network.weights = fit_weights(torch.cat(pairs))
    for name, weight in zip(Features._fields, network.weights, strict=True):
        note(f"{name}: {weight:.2f}")
    save_file(network.half().state_dict(), out)
