"""A reward model: any sequence classifier, scoring a prompt followed by each candidate."""

import threading
from pathlib import Path

import torch
from torch import Tensor
from transformers import AutoModelForSequenceClassification

from domain.chat.conversation import ReplicaRequest
from domain.chat.prompt import last_tokens, render
from domain.errors import UnusableModel
from gpu.device import compute_dtype, device
from gpu.model.architecture import load_config
from gpu.model.inspection import context_length
from gpu.model.tokenizer import Tokenizer


class RewardModel:
    def __init__(self, folder: Path, untrained: bool = False) -> None:
        """If `untrained`, the folder holds any encoder or language model, and gets a new head."""
        self._tokenizer, config = Tokenizer(folder), load_config(folder)
        if untrained:
            config.num_labels = 1
        model, loading = AutoModelForSequenceClassification.from_pretrained(
            folder,
            config=config,
            dtype=torch.float32 if untrained else compute_dtype(device()),
            use_safetensors=True,
            trust_remote_code=False,
            output_loading_info=True,
            ignore_mismatched_sizes=untrained,
        )
        if not untrained and (missing := sorted(loading["missing_keys"])):
            raise UnusableModel(
                f"The reward model has no weights for {missing[0]}.", "Upload the trained model."
            )
        self.model = model.to(device()).eval()
        # RoBERTa counts positions from 2, and its config does not say so.
        positions = context_length(model.config) or self._tokenizer.max_length
        self._limit = min(self._tokenizer.max_length, positions - 2)
        self._pad = model.config.pad_token_id
        self._lock = threading.Lock()

    def score(self, request: ReplicaRequest, texts: list[str]) -> tuple[str, list[float]]:
        """The reward prompt, and the reward of each text after it."""
        prompt = render(request.reward_formatter.map(self._tokenizer.protect), request.conversation)
        rows = [self.encode(prompt, text, request.params.reward_max_token_input) for text in texts]
        return self._tokenizer.reveal(prompt), self.rewards(rows)

    def encode(self, prompt: str, text: str, limit: int) -> list[int]:
        """Cut from the left: the candidates differ at the end."""
        space = " " if prompt[-1:].strip() and not prompt.endswith(">") else ""
        opening, closing = self._tokenizer.opening, self._tokenizer.closing
        room = min(limit, self._limit) - len(opening) - len(closing)
        body = last_tokens(
            prompt + space + text,
            room,
            lambda end: self._tokenizer.encode_prompt(end)[len(opening) :],
        )
        return opening + body + closing or [0]

    @torch.inference_mode()
    def rewards(self, rows: list[list[int]]) -> list[float]:
        scores: list[float] = self.forward(rows).tolist()
        return scores

    def forward(self, rows: list[list[int]]) -> Tensor:
        """The only logit, or else logit 1."""
        # A decoder reads its last token that is not padding. Without a pad token of its own,
        # any token that ends no row will do.
        unused = set(range(len(rows) + 1)) - {row[-1] for row in rows}
        pad = min(unused) if self._pad is None else self._pad
        width = max(map(len, rows))
        ids = torch.tensor([row + [pad] * (width - len(row)) for row in rows], device=device())
        mask = torch.tensor([[1] * len(row) + [0] * (width - len(row)) for row in rows])
        with self._lock:
            self.model.config.pad_token_id = pad
            logits: Tensor = self.model(ids, attention_mask=mask.to(ids.device)).logits.float()
            self.model.config.pad_token_id = self._pad
        return logits[:, min(1, logits.shape[1] - 1)]
