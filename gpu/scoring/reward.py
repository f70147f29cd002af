"""A reward model: any sequence classifier, scoring a prompt followed by each candidate."""

from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
from torch import Tensor
from transformers import AutoModelForSequenceClassification

from domain.chat.conversation import Conversation, ReplicaRequest
from domain.chat.draft import Draft, Line
from domain.chat.fitting import last_tokens
from domain.chat.prompt import render
from domain.errors import UnusableModel
from gpu.device import compute_dtype, device
from gpu.model.architecture import load_config
from gpu.model.inspection import context_length
from gpu.model.tokenizer import Tokenizer
from gpu.prompting.prompter import Prompter
from gpu.scoring import batches


class RewardModel:
    def __init__(self, folder: Path, new_head: bool = False) -> None:
        """With `new_head`, load any encoder or language model and add an untrained head."""
        self._tokenizer = Tokenizer(folder)
        self._prompter = Prompter(self._tokenizer, None)
        config = load_config(folder)
        config.get_text_config().use_cache = False  # It would hold every layer's keys and values.
        if new_head:
            config.num_labels = 1
        model, loading = AutoModelForSequenceClassification.from_pretrained(
            folder,
            config=config,
            dtype=torch.float32 if new_head else compute_dtype(device()),
            use_safetensors=True,
            trust_remote_code=False,
            output_loading_info=True,
            ignore_mismatched_sizes=new_head,
        )
        missing = sorted(loading["missing_keys"])
        if missing and not new_head:
            raise UnusableModel(
                f"The reward model has no weights for {missing[0]}.", "Upload the trained model."
            )
        self.model = model.to(device()).eval()
        # RoBERTa counts positions from 2, and its config does not say so.
        positions = context_length(model.config) or self._tokenizer.max_length
        self._max_length = min(self._tokenizer.max_length, positions - 2)
        self._pad = model.config.pad_token_id

    def score(self, request: ReplicaRequest, texts: list[str]) -> tuple[str, list[float]]:
        """Return the reward prompt, and the reward of each text as its continuation."""
        chat = request.conversation
        limit = request.params.reward_max_token_input
        if request.raw_prompt is not None:
            prompt = self._tokenizer.protect(request.raw_prompt)
        elif request.reward_formatter.use_chat_template:
            prompt, finished = self._in_chat_template(chat, texts, limit)
            rows = [self._encode_end(whole, limit) for whole in finished]
            return self._tokenizer.reveal(prompt), self.rewards(rows)
        else:
            prompt = render(request.reward_formatter.map(self._tokenizer.protect), chat)
        if request.continues:
            rows = [self._encode_end(prompt + text, limit) for text in texts]
        else:
            rows = [self.encode(prompt, text, limit) for text in texts]
        return self._tokenizer.reveal(prompt), self.rewards(rows)

    def _in_chat_template(
        self, chat: Conversation, texts: list[str], limit: int
    ) -> tuple[str, list[str]]:
        """The prompt, and the chat with each text as its last turn, as such models are trained."""
        draft = Draft.of(chat)
        draft = replace(draft, lines=draft.lines[-limit:])  # Each takes at least one token.
        earlier, start = draft.lines, ""
        if chat.continue_final_message:
            earlier, start = draft.lines[:-1], draft.lines[-1].text
        closed = self._prompter.template_prompt(chat, "closed")
        replies = (Line("assistant", chat.bot_name, start + text) for text in texts)
        finished = [closed.render(replace(draft, lines=(*earlier, reply))) for reply in replies]
        prompt = self._prompter.template_prompt(chat, "reply").render(replace(draft, lines=earlier))
        return prompt, finished

    def encode(self, prompt: str, text: str, limit: int) -> list[int]:
        """Tokenize, truncating from the left because candidates differ at the end."""
        space = " " if prompt[-1:].strip() and not prompt.endswith(">") else ""
        return self._encode_end(prompt + space + text, limit)

    def _encode_end(self, text: str, limit: int) -> list[int]:
        prefix, suffix = self._tokenizer.prefix_ids, self._tokenizer.suffix_ids
        budget = min(limit, self._max_length) - len(prefix) - len(suffix)
        body = last_tokens(
            text,
            budget,
            lambda end: self._tokenizer.encode_prompt(end)[len(prefix) :],
        )
        return (prefix + body + suffix) or [0]

    def rewards(self, rows: list[list[int]]) -> list[float]:
        scores: dict[int, float] = {}
        for indices in batches.split([len(row) for row in rows]):
            rewards = batches.run(partial(self.forward, [rows[index] for index in indices]))
            scores.update(zip(indices, rewards.tolist(), strict=True))
        return [scores[index] for index in range(len(rows))]

    def forward(self, rows: list[list[int]]) -> Tensor:
        """Each row's reward: logit 1, or logit 0 if there is only one. Not thread-safe."""
        # A decoder model scores the last non-padding token. If it has no pad token, use any
        # token that does not end a row.
        unused = set(range(len(rows) + 1)) - {row[-1] for row in rows}
        pad = min(unused) if self._pad is None else self._pad
        width = max(map(len, rows))
        target = self.model.device
        ids = torch.tensor([row + [pad] * (width - len(row)) for row in rows], device=target)
        mask = torch.tensor([[1] * len(row) + [0] * (width - len(row)) for row in rows])
        self.model.config.pad_token_id = pad
        logits: Tensor = self.model(ids, attention_mask=mask.to(target)).logits.float()
        self.model.config.pad_token_id = self._pad
        return logits[:, min(1, logits.shape[1] - 1)]
