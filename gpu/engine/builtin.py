"""The built-in engine: continuous batching of all running requests on one thread."""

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
from gpu.engine.decoders.base import DecoderState
from gpu.engine.generation import Generation, GenerationRequest

MAX_RUNNING = 16  # requests in one batch

log = logging.getLogger(__name__)


class Engine(BaseEngine):
    def __init__(self, folder: Path, max_waiting: int = MAX_WAITING) -> None:
        super().__init__(folder)
        self._decoder = load_decoder(folder, device())
        self._waiting: queue.Queue[Generation | None] = queue.Queue(max_waiting)
        self._running: dict[Generation, DecoderState] = {}
        self._step_started: float | None = None
        self._thread = threading.Thread(target=self._loop, name="engine", daemon=True)
        self._thread.start()

    async def step_seconds(self) -> float:
        started = self._step_started
        return 0 if started is None else time.monotonic() - started

    def close(self) -> None:
        self._waiting.put(None)
        self._thread.join()

    def _enqueue(self, request: GenerationRequest) -> Future[list[Candidate]] | None:
        generation = Generation(request, self.tokenizer, self._end_tokens)
        with suppress(queue.Full):
            self._waiting.put_nowait(generation)
            return generation.result
        return None

    @torch.inference_mode()
    def _loop(self) -> None:
        while True:
            with suppress(queue.Empty):
                while len(self._running) < MAX_RUNNING:
                    self._step_started = None
                    generation = self._waiting.get(block=not self._running)
                    if generation is None:
                        return
                    if not generation.result.cancelled():
                        self._step_started = time.monotonic()
                        self._prefill(generation)
            self._step_started = time.monotonic()
            self._step()

    def _prefill(self, generation: Generation) -> None:
        request = generation.request
        try:
            state, logits = self._decoder.prefill(
                request.prompt, request.num_candidates, request.max_steps
            )
        except Exception as error:
            self._fail([generation], error)
        else:
            self._running[generation] = state
            self._advance(generation, logits.expand(request.num_candidates, -1))

    def _step(self) -> None:
        for generation in list(self._running):
            if generation.result.cancelled():
                del self._running[generation]
        batch = list(self._running)
        if not batch:
            return
        tokens = [generation.last_tokens for generation in batch]
        try:
            logits = self._decoder.step(list(self._running.values()), tokens)
        except Exception as error:
            self._fail(batch, error)
        else:
            sizes = [len(each) for each in tokens]
            for generation, rows in zip(batch, logits.split(sizes), strict=True):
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
        """Fail only these requests, and keep the engine running."""
        log.exception("Generation failed")
        for generation in generations:
            self._running.pop(generation, None)
            if generation.result.set_running_or_notify_cancel():
                failure = ReplicaError(f"The model could not generate: {first_line(error)}")
                generation.result.set_exception(failure)
