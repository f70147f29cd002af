"""A reward model: any sequence classifier, scoring a prompt followed by each candidate."""

import threading
from pathlib import Path

import torch
from transformers import AutoModelForSequenceClassification

from domain.conversation import ReplicaRequest
from domain.errors import UnusableModel
from domain.prompt import render
from gpu.architecture import load_config
from gpu.device import compute_dtype, device
from gpu.inspection import context_length
from gpu.tokenizer import Tokenizer


class RewardModel:
    def __init__(self, folder: Path) -> None:
        self._tokenizer = Tokenizer(folder)
        model, loading = AutoModelForSequenceClassification.from_pretrained(
            folder,
            config=load_config(folder),
            dtype=compute_dtype(device()),
            use_safetensors=True,
            trust_remote_code=False,
            output_loading_info=True,
        )
        if missing := sorted(loading["missing_keys"]):
            raise UnusableModel(
                f"The reward model has no weights for {missing[0]}.", "Upload the trained model."
            )
        self._model = model.to(device()).eval()
        # RoBERTa counts positions from 2, and its config does not say so.
        positions = context_length(model.config) or self._tokenizer.max_length
        self._limit = min(self._tokenizer.max_length, positions - 2)
        self._pad = model.config.pad_token_id
        self._lock = threading.Lock()

    def score(self, request: ReplicaRequest, texts: list[str]) -> tuple[str, list[float]]:
        """The reward prompt, and the only logit, or else logit 1, of each text after it."""
        tokenizer = self._tokenizer
        prompt = render(request.reward_formatter.map(tokenizer.protect), request.conversation)
        space = " " if prompt[-1:].strip() and not prompt.endswith(">") else ""
        limit = min(request.params.reward_max_token_input, self._limit)
        rows = [self._encode(prompt + space + text, limit) for text in texts]
        return tokenizer.reveal(prompt), self._forward(rows)

    def _encode(self, text: str, limit: int) -> list[int]:
        """Cut from the left: the candidates differ at the end."""
        opening, closing = self._tokenizer.opening, self._tokenizer.closing
        body = self._tokenizer.encode_prompt(text)[len(opening) :]
        return opening + body[-(limit - len(opening) - len(closing)) :] + closing or [0]

    @torch.inference_mode()
    def _forward(self, rows: list[list[int]]) -> list[float]:
        # A decoder reads its last token that is not padding. Without a pad token of its own,
        # any token that ends no row will do.
        unused = set(range(len(rows) + 1)) - {row[-1] for row in rows}
        pad = min(unused) if self._pad is None else self._pad
        width = max(map(len, rows))
        ids = torch.tensor([row + [pad] * (width - len(row)) for row in rows], device=device())
        mask = torch.tensor([[1] * len(row) + [0] * (width - len(row)) for row in rows])
        with self._lock:
            self._model.config.pad_token_id = pad
            logits = self._model(ids, attention_mask=mask.to(ids.device)).logits.float()
        scores: list[float] = logits[:, min(1, logits.shape[1] - 1)].tolist()
        return scores
