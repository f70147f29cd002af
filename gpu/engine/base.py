"""The base class of the built-in and remote engines."""

from abc import ABC, abstractmethod
from concurrent.futures import Future
from contextlib import suppress
from pathlib import Path

from domain.chat.conversation import Candidate
from domain.chat.params import GenerationParams
from domain.deployment.engines import check_biased_tokens
from domain.errors import InvalidInput, Overloaded, UnusableModel
from gpu.engine.generation import GenerationRequest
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
        self._vocab_size: int = config.get_text_config().vocab_size
        self._end_tokens = end_tokens(folder, self.tokenizer)

    def submit(self, request: GenerationRequest) -> Future[list[Candidate]]:
        """Queue a request. Cancelling the future drops its work."""
        if not request.prompt:
            raise InvalidInput(
                "The prompt is empty.", "Send a message, or set a response template."
            )
        token = max(max(ids) for ids in [request.prompt, *request.forced])
        if token >= self._vocab_size:
            raise InvalidInput(
                f"The model has no embedding for the token {self.tokenizer.decode([token])!r}.",
                "Remove it from the templates.",
            )
        check_biased_tokens(request.params, min(self._vocab_size, self.tokenizer.size))
        result = self._enqueue(request)
        if result is None:
            raise Overloaded("The replica's queue is full.", "Try again in a moment.")
        return result

    def warm_up(self) -> None:
        """Generate once, so that no real request waits for the kernels to compile."""
        params = GenerationParams(max_output_tokens=2)
        self.submit(GenerationRequest([0], params, full_length=True)).result()

    @abstractmethod
    async def step_seconds(self) -> float:
        """Seconds spent in the current step. If the engine hangs, this grows or blocks."""

    @abstractmethod
    def close(self) -> None: ...

    @abstractmethod
    def _enqueue(self, request: GenerationRequest) -> Future[list[Candidate]] | None:
        """Return None if the queue is full."""


def end_tokens(folder: Path, tokenizer: Tokenizer) -> set[int]:
    """The end-of-turn tokens. Chat models declare them in any of three files."""
    configs = [read_config(folder)]
    with suppress(UnusableModel):  # A model works without this file.
        configs.append(read_json(folder / "generation_config.json"))
    tokens = [tokenizer.eos]
    for config in configs:
        value = config.get("eos_token_id")
        tokens += value if isinstance(value, list) else [value]
    return {token for token in tokens if isinstance(token, int)}
