"""One request inside the engine: its candidates, and when each of them ends."""

import secrets
from collections.abc import Collection
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Literal

import torch
from torch import Tensor

from domain.chat.conversation import Candidate
from domain.chat.params import GenerationParams
from domain.chat.replies import cut_at_stop, tidy
from gpu.engine.sampler import GREEDY_BELOW, log_probabilities, sample
from gpu.model.tokenizer import Tokenizer


@dataclass(frozen=True)
class Order:
    prompt: list[int]
    params: GenerationParams
    stopping_words: list[str] = field(default_factory=list)
    seed: int | None = None
    full_length: bool = False
    given: list[list[int]] = field(default_factory=list)  # Score these instead of sampling.

    @property
    def candidates(self) -> int:
        greedy = self.params.temperature < GREEDY_BELOW  # Greedy candidates would all be alike.
        return len(self.given) or (1 if greedy else self.params.best_of)

    @property
    def steps(self) -> int:
        return max(map(len, self.given), default=self.params.max_output_tokens)


@dataclass
class _Draft:
    given: list[int]
    tokens: list[int] = field(default_factory=list)
    log_probability: float = 0.0
    finish: Literal["stop", "length"] | None = None


class Generation:
    def __init__(self, order: Order, tokenizer: Tokenizer, end_tokens: Collection[int]) -> None:
        self.order = order
        self.result: Future[list[Candidate]] = Future()
        self._tokenizer, self._end_tokens = tokenizer, end_tokens
        self._drafts = [_Draft(given) for given in order.given or [[]] * order.candidates]
        self._live = self._drafts
        seed = secrets.randbits(63) if order.seed is None else order.seed
        self._generator = torch.Generator().manual_seed(seed)
        # Decoding after the prompt's end keeps the space that may open a reply.
        self._anchor = order.prompt[-4:]

    @property
    def last_tokens(self) -> list[int]:
        return [draft.tokens[-1] for draft in self._live]

    def advance(self, logits: Tensor) -> list[int]:
        """Give each live candidate its next token. Returns the rows that go on."""
        logits = logits.float()
        tokens = self._choose(logits)
        chosen = log_probabilities(logits, tokens)
        for draft, token, score in zip(self._live, tokens.tolist(), chosen.tolist(), strict=True):
            draft.tokens.append(token)
            draft.log_probability += score
            draft.finish = self._finish(draft)
        rows = [row for row, draft in enumerate(self._live) if draft.finish is None]
        self._live = [self._live[row] for row in rows]
        return rows

    def candidates(self) -> list[Candidate]:
        return [
            Candidate(
                text=self._reply(draft.tokens),
                score=draft.log_probability / len(draft.tokens),
                tokens=len(draft.tokens),
                finish=draft.finish or "length",
            )
            for draft in self._drafts
        ]

    def _choose(self, logits: Tensor) -> Tensor:
        if self.order.given:
            return torch.tensor([d.given[len(d.tokens)] for d in self._live])
        made = torch.tensor([d.tokens for d in self._live], dtype=torch.long, device=logits.device)
        # An embedding is often padded past the tokenizer, with rows that spell nothing.
        return sample(logits[:, : self._tokenizer.size], made, self.order.params, self._generator)

    def _finish(self, draft: _Draft) -> Literal["stop", "length"] | None:
        if draft.given:
            return "stop" if len(draft.tokens) == len(draft.given) else None
        if not self.order.full_length and (
            draft.tokens[-1] in self._end_tokens
            or cut_at_stop(self._text(draft.tokens), self.order.stopping_words) is not None
        ):
            return "stop"
        return "length" if len(draft.tokens) == self.order.steps else None

    def _text(self, tokens: list[int]) -> str:
        start = len(self._tokenizer.decode(self._anchor))
        return self._tokenizer.decode(self._anchor + tokens)[start:]

    def _reply(self, tokens: list[int]) -> str:
        text = self._text(tokens[:-1] if tokens[-1] in self._end_tokens else tokens)
        before_stop = cut_at_stop(self._text(tokens), self.order.stopping_words)
        if before_stop is not None:
            text = text[: len(before_stop)]
        return tidy(text, self._tokenizer.special_spellings(tokens))
