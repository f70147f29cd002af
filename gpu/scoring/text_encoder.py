"""Encodes texts for the default ranker, with a frozen sentence encoder."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import normalize
from transformers import AutoModel

from gpu.model.architecture import load_config
from gpu.scoring.classifier import WindowedModel

MAX_TOKENS = 1024
WINDOW_TOKENS = 96
SYNTAX_LAYER = 3  # later layers of a sentence encoder keep little of the word order
_MAX_TOKEN_CHARACTERS = 16
_PLAIN_PUNCTUATION = str.maketrans("\u2018\u2019\u201c\u201d\u2013\u2014", "''\"\"--")


class EncodedText(NamedTuple):
    tokens: list[int]
    states: Tensor  # one row for each token, from SYNTAX_LAYER
    style: Tensor  # the mean of SYNTAX_LAYER, of length 1
    meaning: Tensor  # the sentence embedding, of length 1


class TextEncoder(WindowedModel):
    def __init__(self, folder: Path, on_cpu: bool = False) -> None:
        config = load_config(folder)
        model = AutoModel.from_pretrained(folder, config=config, use_safetensors=True)
        super().__init__(folder, model, on_cpu)

    def tokenize(self, text: str) -> list[int]:
        """The text's first tokens. They do not depend on case, or on spaces around punctuation."""
        text = text[: MAX_TOKENS * _MAX_TOKEN_CHARACTERS].translate(_PLAIN_PUNCTUATION)
        text = re.sub(r" (?=n't\b)", "", text.replace("\u2026", "..."))
        return self._tokenizer.encode(text)[:MAX_TOKENS]

    def encode(self, texts: Sequence[list[int]]) -> list[EncodedText]:
        windows = [self._split(tokens) for tokens in texts]
        outputs = self.vectors([row for rows in windows for row in rows], lambda _: None)
        encoded = []
        for tokens, rows in zip(texts, windows, strict=True):
            unpadded = [outputs[row][: len(row)] for row in rows]
            style, meaning = normalize(torch.cat(unpadded).mean(0))
            states = torch.cat([each[1:-1, 0] for each in unpadded])  # without [CLS] and [SEP]
            encoded.append(EncodedText(tokens, states, style, meaning))
        return encoded

    def _split(self, tokens: list[int]) -> list[tuple[int, ...]]:
        """Windows of equal length, so that the last is not a fragment."""
        count = 1 + len(tokens) // WINDOW_TOKENS
        prefix, suffix = self._tokenizer.prefix_ids, self._tokenizer.suffix_ids
        parts = torch.tensor(tokens).tensor_split(count)
        return [(*prefix, *part.tolist(), *suffix) for part in parts]

    def _forward(self, ids: Tensor, mask: Tensor) -> Tensor:
        layers = self._model(ids, attention_mask=mask, output_hidden_states=True).hidden_states
        return torch.stack([layers[SYNTAX_LAYER], layers[-1]], dim=2)
