"""The built-in family-friendly classifier: a sentence encoder from the Hub, and a linear head."""

from collections.abc import Callable, Sequence
from pathlib import Path

import torch
from torch import Tensor
from torch.nn.functional import normalize
from transformers import AutoModel

from domain.friendliness import Verdict
from gpu.architecture import load_config
from gpu.device import device
from gpu.head import Head
from gpu.tokenizer import Tokenizer

WINDOW, STRIDE = 128, 96  # tokens
BATCH = 32


class Encoder:
    def __init__(self, folder: Path) -> None:
        self._tokenizer = Tokenizer(folder)
        model = AutoModel.from_pretrained(folder, config=load_config(folder), use_safetensors=True)
        self._model = model.to(device()).eval()

    @torch.inference_mode()
    def embed(self, texts: Sequence[str], report: Callable[[str], None]) -> list[Tensor]:
        """For each text, a unit vector for each of the overlapping windows that cover it."""
        windows = [self._windows(text) for text in texts]
        rows = [row for text in windows for row in text]
        by_length = sorted(range(len(rows)), key=lambda index: len(rows[index]))
        vectors = torch.empty(len(rows), self._model.config.hidden_size)
        for start in range(0, len(rows), BATCH):
            report(f"{start} of {len(rows)} passages")
            batch = by_length[start : start + BATCH]
            vectors[batch] = self._pool([rows[index] for index in batch])
        return list(vectors.split([len(text) for text in windows]))

    def _windows(self, text: str) -> list[list[int]]:
        tokenizer = self._tokenizer
        ids = tokenizer.encode(text)
        starts = [*range(0, len(ids) - WINDOW, STRIDE), max(0, len(ids) - WINDOW)]
        return [tokenizer.opening + ids[at : at + WINDOW] + tokenizer.closing for at in starts]

    def _pool(self, rows: list[list[int]]) -> Tensor:
        width = max(map(len, rows))
        ids = torch.tensor([row + [0] * (width - len(row)) for row in rows], device=device())
        mask = (torch.arange(width) < torch.tensor([[len(row)] for row in rows])).to(ids.device)
        states = self._model(ids, attention_mask=mask).last_hidden_state
        return normalize((states * mask[..., None]).sum(1).float()).cpu()


class Classifier:
    def __init__(self, head: Head, encoder_folder: Path) -> None:
        self._encoder = Encoder(encoder_folder)
        self._weights, self._bias = torch.tensor(head.weights), head.bias

    def classify(self, texts: Sequence[str], report: Callable[[str], None]) -> list[Verdict]:
        """A text is as risky as its riskiest window."""
        risks = [
            float((windows @ self._weights + self._bias).max().sigmoid()) if text.strip() else 0.0
            for text, windows in zip(texts, self._encoder.embed(texts, report), strict=True)
        ]
        return [Verdict(family_friendly=risk < 0.5, risk=risk) for risk in risks]
