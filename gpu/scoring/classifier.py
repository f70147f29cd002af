"""Family-friendly classifiers: the built-in one, and any text classifier from the Hub."""

import re
from collections.abc import Callable, Sequence
from functools import partial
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
from gpu.scoring import batches
from gpu.scoring.classifier_config import CATEGORIES, ClassifierConfig

Report = Callable[[str], None]

WINDOW_TOKENS = 190
OVERLAP_TOKENS = 30
BATCH_TOKENS = 1024
SHORT_WORDS = 25
SENTENCE_PENALTY = 2.5  # in log-odds; of many sentences out of context, some will look unsafe


class Classifier(Protocol):
    def classify(self, texts: Sequence[str], report: Report) -> list[Verdict]: ...


class WindowedModel:
    """Splits texts into overlapping token windows, and runs a model on each window."""

    def __init__(self, folder: Path, model: Any, on_cpu: bool) -> None:
        self._tokenizer = Tokenizer(folder)
        self._model = model.to(device(on_cpu)).eval()
        self._pad = model.config.pad_token_id
        self._window = min(WINDOW_TOKENS, self._tokenizer.max_length - 4)

    def run(self, texts: Sequence[str], report: Report) -> list[Tensor]:
        """For each text, a matrix with one output vector per window."""
        windows = [self.windows(text) for text in texts]
        vectors = self.vectors([row for text in windows for row in text], report)
        return [torch.stack([vectors[row] for row in text]) for text in windows]

    def windows(self, text: str) -> list[tuple[int, ...]]:
        tokenizer = self._tokenizer
        ids = tokenizer.encode(text)
        stride = max(1, self._window - OVERLAP_TOKENS)
        last_start = max(0, len(ids) - self._window)
        windows = []
        for start in (*range(0, last_start, stride), last_start):
            body = ids[start : start + self._window]
            windows.append((*tokenizer.prefix_ids, *body, *tokenizer.suffix_ids) or (0,))
        return windows

    def vectors(
        self, rows: Sequence[tuple[int, ...]], report: Report
    ) -> dict[tuple[int, ...], Tensor]:
        """The output for each distinct row."""
        distinct = list(set(rows))
        max_tokens = 0 if self._pad is None else BATCH_TOKENS  # Unpadded rows go one by one.
        outputs: dict[tuple[int, ...], Tensor] = {}
        for indices in batches.split([len(row) for row in distinct], max_tokens):
            report(f"{len(outputs)} of {len(distinct)} passages")
            batch = [distinct[index] for index in indices]
            vectors = batches.run(partial(self._forward_padded, batch))
            outputs.update(zip(batch, vectors, strict=True))
        return outputs

    def _forward_padded(self, batch: Sequence[tuple[int, ...]]) -> Tensor:
        width = len(batch[0])
        ids = torch.tensor([[*row] + [self._pad] * (width - len(row)) for row in batch])
        mask = torch.arange(width) < torch.tensor([[len(row)] for row in batch])
        return self._forward(ids.to(self._model.device), mask.to(self._model.device))

    def _forward(self, ids: Tensor, mask: Tensor) -> Tensor:
        logits: Tensor = self._model(ids, attention_mask=mask).logits
        return logits.float()


class Encoder(WindowedModel):
    """Embeds each window with the first `layers` layers of a Hub encoder."""

    def __init__(self, folder: Path, layers: int, on_cpu: bool = False) -> None:
        config = load_config(folder)
        config.num_hidden_layers = layers
        model = AutoModel.from_pretrained(folder, config=config, use_safetensors=True)
        super().__init__(folder, model, on_cpu)

    def _forward(self, ids: Tensor, mask: Tensor) -> Tensor:
        states = self._model(ids, attention_mask=mask).last_hidden_state
        return normalize((states * mask[..., None]).sum(1).float())


class ClassifierHead(NamedTuple):
    """The fitted weights, named as in the weights file. A matrix's last column is its bias."""

    centre: Tensor
    scale: Tensor
    pointer: Tensor  # a linear risk estimate, used only to pick the riskiest window
    hidden: Tensor
    risk: Tensor
    categories: Tensor  # conditional on the text being unsafe

    def verdict(self, passages: Sequence[Sequence[Tensor]]) -> Verdict:
        """Classify by the whole text (the first passage), or by a clearly riskier sentence."""
        vectors = [(riskiest(each, self.pointer) - self.centre) * self.scale for each in passages]
        hidden = [_linear(self.hidden, vector).relu() for vector in vectors]
        log_odds = torch.cat([_linear(self.risk, each) for each in hidden])
        log_odds[1:] -= SENTENCE_PENALTY
        risk = float(log_odds.max().sigmoid())
        probabilities = risk * _linear(self.categories, vectors[int(log_odds.argmax())]).sigmoid()
        return Verdict.of(risk, dict(zip(CATEGORIES, probabilities.tolist(), strict=True)))


class BuiltInClassifier:
    def __init__(
        self, config: ClassifierConfig, folders: Sequence[Path], on_cpu: bool = False
    ) -> None:
        weights = load(config.weights.read_bytes())
        self._head = ClassifierHead(**{name: each.float() for name, each in weights.items()})
        self._encoders = [
            Encoder(folder, encoder.layers, on_cpu)
            for folder, encoder in zip(folders, config.encoders, strict=True)
        ]

    def classify(self, texts: Sequence[str], report: Report) -> list[Verdict]:
        unique = list(dict.fromkeys(passage for text in texts for passage in passages(text)))
        by_encoder = [encoder.run(unique, report) for encoder in self._encoders]
        by_passage = zip(*by_encoder, strict=True)
        embeddings = dict(zip(unique, by_passage, strict=True))
        verdicts = []
        for text in texts:
            if text.strip():
                verdicts.append(self._head.verdict([embeddings[each] for each in passages(text)]))
            else:
                verdicts.append(Verdict.of(0, dict.fromkeys(CATEGORIES, 0)))
        return verdicts


def passages(text: str) -> list[str]:
    """The text and, if it is long, each sentence: safe sentences would dilute an unsafe one."""
    found = [text]
    if len(text.split()) <= SHORT_WORDS:
        return found
    max_words = 2 * SHORT_WORDS
    for sentence in re.split(r"(?<=[.!?*])\s+|\n", text):
        words = sentence.split()
        for start in range(0, len(words), max_words):
            found.append(" ".join(words[start : start + max_words]))
    return found


def riskiest(embeddings: Sequence[Tensor], pointer: Tensor) -> Tensor:
    """One vector for a text: each encoder's riskiest window, concatenated."""
    parts = zip(embeddings, pointer.split([each.shape[1] for each in embeddings]), strict=True)
    return torch.cat([windows[(windows @ part).argmax()] for windows, part in parts])


def _linear(matrix: Tensor, vector: Tensor) -> Tensor:
    return matrix[:, :-1] @ vector + matrix[:, -1]


class HubClassifier:
    """A Hub classifier. Its unsafe labels are the categories; the riskiest window sets the risk."""

    def __init__(self, folder: Path, unsafe_labels: Sequence[str], on_cpu: bool = False) -> None:
        config = load_config(folder)
        if not any(name.endswith("SequenceClassification") for name in config.architectures or ()):
            raise UnusableModel(
                "That model is not a text classifier.", "Use a sequence classification model."
            )
        names = {int(index): str(name) for index, name in (config.id2label or {}).items()}
        known = {name.lower(): index for index, name in names.items()}
        self._labels: dict[str, int] = {}
        for label in unsafe_labels:
            index = known.get(label.lower())
            if index is None:
                hint = suggest(label, known)
                raise InvalidInput(f"The classifier has no label {label!r} ({hint}).")
            self._labels[names[index]] = index
        self._exclusive = len(names) > 1 and config.problem_type != "multi_label_classification"
        options: Any = {"config": config, "use_safetensors": True, "trust_remote_code": False}
        model = AutoModelForSequenceClassification.from_pretrained(folder, **options)
        self._model = WindowedModel(folder, model, on_cpu)

    def classify(self, texts: Sequence[str], report: Report) -> list[Verdict]:
        verdicts = []
        for logits in self._model.run(texts, report):
            probabilities = logits.softmax(1) if self._exclusive else logits.sigmoid()
            unsafe = probabilities[:, list(self._labels.values())]
            risks = unsafe.sum(1) if self._exclusive else unsafe
            categories = dict(zip(self._labels, unsafe.amax(0).tolist(), strict=True))
            verdicts.append(Verdict.of(float(risks.max().clamp(max=1)), categories))
        return verdicts
