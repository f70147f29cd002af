"""Measures how much a small language model is surprised by a text, and by where it ends."""

import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import torch
from torch.nn.functional import cross_entropy
from transformers import AutoModelForCausalLM

from domain.chat.defects.fluency import Fluency
from gpu.device import device
from gpu.model.tokenizer import Tokenizer

Row = tuple[int, ...]

PREFIX = "B:"  # as in the transcript of a chat
MAX_TOKENS = 192
BATCH_TOKENS = 512
_ENDS_A_SENTENCE = re.compile(r" ?[.!?\n]")


class FluencyModel:
    def __init__(self, folder: Path) -> None:
        self._tokenizer = tokenizer = Tokenizer(folder)
        model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
        self._model = model.to(device()).eval()
        self._prefix = tokenizer.encode(PREFIX)
        spellings = (tokenizer.decode([token]) for token in range(tokenizer.size))
        self._endings = [i for i, each in enumerate(spellings) if _ENDS_A_SENTENCE.match(each)]

    def measure(self, texts: Sequence[str], report: Callable[[str], None]) -> list[Fluency]:
        rows = [tuple(self._tokenizer.encode(f" {text}")[:MAX_TOKENS]) for text in texts]
        distinct = set(rows)
        measured: dict[Row, Fluency] = {}
        for batch in _batches(distinct):
            report(f"{len(measured)} of {len(distinct)} passages")
            measured.update(zip(batch, self._measure(batch), strict=True))
        return [measured[row] for row in rows]

    @torch.inference_mode()
    def _measure(self, batch: Sequence[Row]) -> Iterator[Fluency]:
        # Attention is causal, so padding at the end needs no mask.
        width = max(map(len, batch))
        padded = [[*self._prefix, *row, *[0] * (width - len(row))] for row in batch]
        ids = torch.tensor(padded, device=device())
        logits = self._model(ids, use_cache=False, logits_to_keep=width + 1).logits
        for row, predictions in zip(batch, logits, strict=True):
            targets = torch.tensor(row, device=device())
            loss = cross_entropy(predictions[: len(row)], targets, reduction="sum")
            ending = predictions[len(row)].softmax(0)[self._endings].sum().logit(eps=1e-7)
            yield Fluency(len(row), float(loss), float(ending))


def _batches(rows: set[Row]) -> Iterator[list[Row]]:
    """Rows of similar length go together, since padding costs as much as text."""
    remaining = sorted(rows, key=lambda row: (len(row), row), reverse=True)
    while remaining:
        count = BATCH_TOKENS // len(remaining[0])
        yield remaining[:count]
        del remaining[:count]
