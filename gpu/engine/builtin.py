"""The built-in engine: one thread that steps all running requests together."""

import logging
import queue
import threading
import time
from concurrent.futures import Future
from contextlib import suppress
from pathlib import Path

import torch

from domain.chat.conversation import Candidate
from domain.errors import ReplicaError, first_line
from gpu.device import device
from gpu.engine.base import MAX_WAITING, BaseEngine
from gpu.engine.decoders import load_decoder
from gpu.engine.decoders.base import Memory
from gpu.engine.generation import Generation, Order

MAX_RUNNING = 16  # requests in one batch

log = logging.getLogger(__name__)


class Engine(BaseEngine):
    def __init__(self, folder: Path, max_waiting: int = MAX_WAITING) -> None:
        super().__init__(folder)
        self._decoder = load_decoder(folder, device())
        self._waiting: queue.Queue[Generation | None] = queue.Queue(max_waiting)
        self._running: dict[Generation, Memory] = {}
        self._step_began: float | None = None
        self._thread = threading.Thread(target=self._work, name="engine", daemon=True)
        self._thread.start()

    async def step_seconds(self) -> float:
        began = self._step_began
        return 0 if began is None else time.monotonic() - began

    def close(self) -> None:
        self._waiting.put(None)
        self._thread.join()

    def _queue(self, order: Order) -> Future[list[Candidate]] | None:
        generation = Generation(order, self.tokenizer, self._end_tokens)
        with suppress(queue.Full):
            self._waiting.put_nowait(generation)
            return generation.result
        return None

    @torch.inference_mode()
    def _work(self) -> None:
        while True:
            with suppress(queue.Empty):
                while len(self._running) < MAX_RUNNING:
                    self._step_began = None
                    generation = self._waiting.get(block=not self._running)
                    if generation is None:
                        return
                    if not generation.result.cancelled():
                        self._step_began = time.monotonic()
                        self._prefill(generation)
            self._step_began = time.monotonic()
            self._step()

    def _prefill(self, generation: Generation) -> None:
        order = generation.order
        try:
            memory, logits = self._decoder.prefill(order.prompt, order.candidates, order.steps)
        except Exception as error:
            self._fail([generation], error)
        else:
            self._running[generation] = memory
            self._advance(generation, logits.expand(order.candidates, -1))

    def _step(self) -> None:
        self._running = {g: m for g, m in self._running.items() if not g.result.cancelled()}
        if not (batch := list(self._running)):
            return
        tokens = [generation.last_tokens for generation in batch]
        try:
            logits = self._decoder.step(list(self._running.values()), tokens)
        except Exception as error:
            self._fail(batch, error)
        else:
            for generation, rows in zip(batch, logits.split(list(map(len, tokens))), strict=True):
                self._advance(generation, rows)

    def _advance(self, generation: Generation, logits: torch.Tensor) -> None:
        try:
            rows = generation.advance(logits)
            if not rows:
                candidates = generation.candidates()
                del self._running[generation]
                if generation.result.set_running_or_notify_cancel():
                    generation.result.set_result(candidates)
            elif len(rows) < len(logits):
                self._running[generation].keep(rows)
        except Exception as error:
            self._fail([generation], error)

    def _fail(self, generations: list[Generation], error: Exception) -> None:
        """Fail these requests only: the engine goes on."""
        log.exception("Generation failed")
        for generation in generations:
            self._running.pop(generation, None)
            if generation.result.set_running_or_notify_cancel():
                failure = ReplicaError(f"The model could not generate: {first_line(error)}")
                generation.result.set_exception(failure)
