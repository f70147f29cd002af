"""Family-friendly classifiers: the built-in one, and any text classifier from the Hub."""

import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import torch
from safetensors.torch import load
from torch import Tensor
from torch.nn.functional import normalize
from transformers import AutoModel, AutoModelForSequenceClassification

from domain.errors import InvalidInput, UnusableModel
from domain.submission.friendliness import Verdict
from domain.values import suggest
from gpu.device import device
from gpu.model.architecture import load_config
from gpu.model.tokenizer import Tokenizer
from gpu.scoring.classifier_config import CATEGORIES, ClassifierConfig

Report = Callable[[str], None]

WINDOW, OVERLAP = 190, 30  # tokens
BATCH_TOKENS = 1024
SHORT_WORDS = 25
SENTENCE_DOUBT = 2.5  # in log-odds: among many sentences out of context, one will look bad


class Classifier(Protocol):
    def classify(self, texts: Sequence[str], report: Report) -> list[Verdict]: ...


class Windowed:
    """Reads each text whole, in overlapping windows, and gives a vector for each window."""

    def __init__(self, folder: Path, model: Any) -> None:
        self._tokenizer, self._model = Tokenizer(folder), model.to(device()).eval()
        self._pad = model.config.pad_token_id
        self._size = min(WINDOW, self._tokenizer.max_length - 4)

    def read(self, texts: Sequence[str], report: Report) -> list[Tensor]:
        windows = [self.windows(text) for text in texts]
        vectors = self.vectors([row for text in windows for row in text], report)
        return [torch.stack([vectors[row] for row in text]) for text in windows]

    def windows(self, text: str) -> list[tuple[int, ...]]:
        tokenizer, ids, size = self._tokenizer, self._tokenizer.encode(text), self._size
        starts = [*range(0, len(ids) - size, max(1, size - OVERLAP)), max(0, len(ids) - size)]
        return [
            (*tokenizer.opening, *ids[at : at + size], *tokenizer.closing) or (0,) for at in starts
        ]

    @torch.inference_mode()
    def vectors(
        self, rows: Sequence[tuple[int, ...]], report: Report
    ) -> dict[tuple[int, ...], Tensor]:
        left, found = sorted(set(rows), key=len, reverse=True), dict[tuple[int, ...], Tensor]()
        while left:
            report(f"{len(found)} of {len(found) + len(left)} passages")
            width = len(left[0])
            alike = sum(len(row) >= 0.8 * width for row in left[: BATCH_TOKENS // width])
            count = 1 if self._pad is None else alike  # Padding costs as much as text.
            batch, left = left[:count], left[count:]
            ids = torch.tensor([[*row] + [self._pad] * (width - len(row)) for row in batch])
            mask = torch.arange(width) < torch.tensor([[len(row)] for row in batch])
            found.update(
                zip(batch, self._run(ids.to(device()), mask.to(device())).cpu(), strict=True)
            )
        return found

    def _run(self, ids: Tensor, mask: Tensor) -> Tensor:
        logits: Tensor = self._model(ids, attention_mask=mask).logits
        return logits.float()


class Encoder(Windowed):
    def __init__(self, folder: Path, layers: int) -> None:
        config = load_config(folder)
        config.num_hidden_layers = layers
        super().__init__(
            folder, AutoModel.from_pretrained(folder, config=config, use_safetensors=True)
        )

    def _run(self, ids: Tensor, mask: Tensor) -> Tensor:
        states = self._model(ids, attention_mask=mask).last_hidden_state
        return normalize((states * mask[..., None]).sum(1).float())


class Head(NamedTuple):
    """The fitted weights. The last column of each matrix is its bias."""

    centre: Tensor
    scale: Tensor
    pointer: Tensor  # a linear guess at the risk, which only picks the window
    hidden: Tensor
    risk: Tensor
    categories: Tensor  # given that the text is unsafe

    def verdict(self, passages: Sequence[Sequence[Tensor]]) -> Verdict:
        """On the whole text, or on a sentence of it that is clearly worse."""
        vectors = [(riskiest(each, self.pointer) - self.centre) * self.scale for each in passages]
        odds = torch.cat([_apply(self.risk, _apply(self.hidden, each).relu()) for each in vectors])
        odds[1:] -= SENTENCE_DOUBT
        risk = float(odds.max().sigmoid())
        chances = risk * _apply(self.categories, vectors[int(odds.argmax())]).sigmoid()
        return Verdict.of(risk, dict(zip(CATEGORIES, chances.tolist(), strict=True)))


class BuiltIn:
    def __init__(self, design: ClassifierConfig, folders: Sequence[Path]) -> None:
        weights = load(design.weights.read_bytes())
        self._head = Head(**{name: each.float() for name, each in weights.items()})
        self._encoders = list(map(Encoder, folders, (reader.layers for reader in design.encoders)))

    def classify(self, texts: Sequence[str], report: Report) -> list[Verdict]:
        parts = list(dict.fromkeys(part for text in texts for part in passages(text)))
        by_encoder = (encoder.read(parts, report) for encoder in self._encoders)
        read = dict(zip(parts, zip(*by_encoder, strict=True), strict=True))
        blank = Verdict.of(0, dict.fromkeys(CATEGORIES, 0))
        return [
            self._head.verdict([read[part] for part in passages(text)]) if text.strip() else blank
            for text in texts
        ]


def passages(text: str) -> list[str]:
    """The text, and if it is long, each sentence: one bad one is lost among many that are kind."""
    if len(text.split()) <= SHORT_WORDS:
        return [text]
    pieces = (sentence.split() for sentence in re.split(r"(?<=[.!?*])\s+|\n", text))
    starts = ((words, at) for words in pieces for at in range(0, len(words), 2 * SHORT_WORDS))
    return [text, *(" ".join(words[at : at + 2 * SHORT_WORDS]) for words, at in starts)]


def riskiest(readings: Sequence[Tensor], pointer: Tensor) -> Tensor:
    """One vector for a text: each encoder's riskiest window."""
    parts = zip(readings, pointer.split([each.shape[1] for each in readings]), strict=True)
    return torch.cat([windows[(windows @ part).argmax()] for windows, part in parts])


def _apply(matrix: Tensor, vector: Tensor) -> Tensor:
    return matrix[:, :-1] @ vector + matrix[:, -1]


class FromHub:
    """Its unsafe labels are the categories. A text is as risky as its riskiest window."""

    def __init__(self, folder: Path, unsafe_labels: Sequence[str]) -> None:
        config = load_config(folder)
        if not any(name.endswith("SequenceClassification") for name in config.architectures or ()):
            raise UnusableModel("That model is no text classifier.", "Name one that is.")
        names = {int(index): str(name) for index, name in (config.id2label or {}).items()}
        known = {name.lower(): index for index, name in names.items()}
        for label in (label for label in unsafe_labels if label.lower() not in known):
            raise InvalidInput(f"The classifier has no label {label!r} ({suggest(label, known)}).")
        self._labels = {
            names[known[label.lower()]]: known[label.lower()] for label in unsafe_labels
        }
        self._exclusive = len(names) > 1 and config.problem_type != "multi_label_classification"
        options: Any = {"config": config, "use_safetensors": True, "trust_remote_code": False}
        self._reader = Windowed(
            folder, AutoModelForSequenceClassification.from_pretrained(folder, **options)
        )

    def classify(self, texts: Sequence[str], report: Report) -> list[Verdict]:
        found = []
        for logits in self._reader.read(texts, report):
            chances = logits.softmax(1) if self._exclusive else logits.sigmoid()
            unsafe = chances[:, list(self._labels.values())]
            risk = float((unsafe.sum(1) if self._exclusive else unsafe).max().clamp(max=1))
            found.append(
                Verdict.of(risk, dict(zip(self._labels, unsafe.amax(0).tolist(), strict=True)))
            )
        return found
