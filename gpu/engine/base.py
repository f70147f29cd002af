"""What the built-in engine and the remote one have in common."""

from abc import ABC, abstractmethod
from concurrent.futures import Future
from contextlib import suppress
from pathlib import Path

from domain.chat.conversation import Candidate
from domain.errors import InvalidInput, Overloaded, UnusableModel
from gpu.engine.generation import Order
from gpu.model.architecture import load_config
from gpu.model.config import read_config, read_json
from gpu.model.inspection import context_length
from gpu.model.tokenizer import Tokenizer

MAX_WAITING = 128


class BaseEngine(ABC):
    def __init__(self, folder: Path) -> None:
        self.tokenizer = Tokenizer(folder)
        config = load_config(folder)
        self.context_length = context_length(config)
        self._vocabulary: int = config.get_text_config().vocab_size
        self._end_tokens = _end_tokens(folder, self.tokenizer)

    def submit(self, order: Order) -> Future[list[Candidate]]:
        """Queue an order. Cancelling the future drops its work."""
        if not order.prompt:
            raise InvalidInput(
                "The prompt is empty.", "Send a message, or set a response template."
            )
        if (token := max(map(max, [order.prompt, *order.given]))) >= self._vocabulary:
            raise InvalidInput(
                f"The model has no embedding for the token {self.tokenizer.decode([token])!r}.",
                "Take it out of the templates.",
            )
        if (result := self._queue(order)) is None:
            raise Overloaded("The replica's queue is full.", "Try again in a moment.")
        return result

    @abstractmethod
    async def step_seconds(self) -> float:
        """For how long it has been in its present step. If it hangs, this grows or blocks."""

    @abstractmethod
    def close(self) -> None: ...

    @abstractmethod
    def _queue(self, order: Order) -> Future[list[Candidate]] | None:
        """None if there is no room."""


def _end_tokens(folder: Path, tokenizer: Tokenizer) -> set[int]:
    """Chat models name the end of a turn in any of three files."""
    configs = [read_config(folder)]
    with suppress(UnusableModel):  # A model works without this file.
        configs.append(read_json(folder / "generation_config.json"))
    named = [tokenizer.eos]
    for config in configs:
        value = config.get("eos_token_id")
        named += value if isinstance(value, list) else [value]
    return {token for token in named if isinstance(token, int)}
