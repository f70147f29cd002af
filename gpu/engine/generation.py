"""A generation request, and the state of its candidates while the engine runs it."""

import secrets
from collections.abc import Callable, Collection
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Literal

import torch
from torch import Tensor

from domain.chat.conversation import Candidate
from domain.chat.params import GenerationParams
from domain.chat.replies import clean_reply, cut_at_stop
from gpu.engine.sampler import GREEDY_BELOW, log_probabilities, sample
from gpu.model.tokenizer import Tokenizer


@dataclass(frozen=True)
class GenerationRequest:
    prompt: list[int]
    params: GenerationParams
    stopping_words: list[str] = field(default_factory=list)
    seed: int | None = None
    full_length: bool = False  # Ignore end tokens and stopping words, as a profile run does.
    forced: list[list[int]] = field(default_factory=list)  # Score these replies; do not sample.
    continues: bool = False  # The reply continues the prompt's text, so it keeps leading spaces.
    # Called with each new piece of a single candidate. The pieces add up to its final text.
    on_text: Callable[[str], None] | None = None

    @property
    def num_candidates(self) -> int:
        if self.forced:
            return len(self.forced)
        if self.params.temperature < GREEDY_BELOW:
            return 1  # Greedy candidates would all be identical.
        return self.params.best_of

    @property
    def max_steps(self) -> int:
        return max(map(len, self.forced), default=self.params.max_output_tokens)


@dataclass
class _Sequence:
    forced: list[int]
    tokens: list[int] = field(default_factory=list)
    log_probability: float = 0.0
    finish: Literal["stop", "length"] | None = None


class Generation:
    def __init__(
        self, request: GenerationRequest, tokenizer: Tokenizer, end_tokens: Collection[int]
    ) -> None:
        self.request = request
        self.result: Future[list[Candidate]] = Future()
        self._tokenizer = tokenizer
        self._end_tokens = end_tokens
        forced = request.forced or [[]] * request.num_candidates
        self._sequences = [_Sequence(tokens) for tokens in forced]
        self._running = self._sequences
        seed = secrets.randbits(63) if request.seed is None else request.seed
        self._generator = torch.Generator().manual_seed(seed)
        # Decoding a reply after the prompt's last tokens preserves its leading space.
        self._prompt_tail = request.prompt[-4:]

    @property
    def last_tokens(self) -> list[int]:
        return [sequence.tokens[-1] for sequence in self._running]

    def advance(self, logits: Tensor) -> list[int]:
        """Append a token to each running candidate. Return the rows that are still running."""
        logits = logits.float()
        tokens = self._next_tokens(logits)
        chosen = log_probabilities(logits, tokens)
        for sequence, token, score in zip(
            self._running, tokens.tolist(), chosen.tolist(), strict=True
        ):
            sequence.tokens.append(token)
            sequence.log_probability += score
            sequence.finish = self._finish_reason(sequence)
        rows = [row for row, sequence in enumerate(self._running) if sequence.finish is None]
        self._running = [self._running[row] for row in rows]
        return rows

    def candidates(self) -> list[Candidate]:
        return [
            Candidate(
                text=self._reply(sequence.tokens),
                score=sequence.log_probability / len(sequence.tokens),
                tokens=len(sequence.tokens),
                finish=sequence.finish or "length",
            )
            for sequence in self._sequences
        ]

    def _next_tokens(self, logits: Tensor) -> Tensor:
        if self.request.forced:
            return torch.tensor([each.forced[len(each.tokens)] for each in self._running])
        tokens = [each.tokens for each in self._running]
        generated = torch.tensor(tokens, dtype=torch.long, device=logits.device)
        # The embedding matrix is often padded beyond the tokenizer's vocabulary.
        logits = logits[:, : self._tokenizer.size]
        return sample(logits, generated, self.request.params, self._generator)

    def _finish_reason(self, sequence: _Sequence) -> Literal["stop", "length"] | None:
        if sequence.forced:
            return "stop" if len(sequence.tokens) == len(sequence.forced) else None
        if not self.request.full_length and (
            sequence.tokens[-1] in self._end_tokens
            or cut_at_stop(self._text(sequence.tokens), self.request.stopping_words) is not None
        ):
            return "stop"
        return "length" if len(sequence.tokens) == self.request.max_steps else None

    def _text(self, tokens: list[int]) -> str:
        start = len(self._tokenizer.decode(self._prompt_tail))
        return self._tokenizer.decode(self._prompt_tail + tokens)[start:]

    def _reply(self, tokens: list[int]) -> str:
        text = self._text(tokens[:-1] if tokens[-1] in self._end_tokens else tokens)
        before_stop = cut_at_stop(self._text(tokens), self.request.stopping_words)
        if before_stop is not None:
            text = text[: len(before_stop)]
        return clean_reply(text, self._tokenizer.special_tokens(tokens))
