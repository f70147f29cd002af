"""An engine that asks an OpenAI-compatible completions server, such as vLLM."""

import asyncio
import threading
from concurrent.futures import Future
from contextlib import suppress
from pathlib import Path
from statistics import fmean
from typing import Any

import httpx

from domain.chat.conversation import Candidate
from domain.chat.replies import cut_at_stop, tidy
from domain.errors import ReplicaError, first_line
from gpu.engine.base import MAX_WAITING, BaseEngine
from gpu.engine.generation import Order

SERVED_NAME = "model"


class RemoteEngine(BaseEngine):
    """It sends token ids, so that what users type can never become a control token."""

    def __init__(self, folder: Path, socket: Path, max_waiting: int = 2 * MAX_WAITING) -> None:
        super().__init__(folder)
        # A connection that is kept may be closed by the server just as it is used again.
        limits = httpx.Limits(max_connections=None, max_keepalive_connections=0)
        transport = httpx.AsyncHTTPTransport(uds=str(socket), limits=limits)
        self._http = httpx.AsyncClient(transport=transport, base_url="http://engine", timeout=None)
        self._room = threading.BoundedSemaphore(max_waiting)
        self._loop = asyncio.new_event_loop()
        threading.Thread(target=self._loop.run_forever, name="engine", daemon=True).start()

    async def step_seconds(self) -> float:
        """The server keeps track of its own steps. This waits until it answers at all."""
        check = asyncio.run_coroutine_threadsafe(self._http.get("/health"), self._loop)
        with suppress(httpx.TransportError):  # If it has ended, this process ends too.
            await asyncio.wrap_future(check)
        return 0

    def close(self) -> None:
        asyncio.run_coroutine_threadsafe(self._http.aclose(), self._loop).result()
        self._loop.call_soon_threadsafe(self._loop.stop)

    def _queue(self, order: Order) -> Future[list[Candidate]] | None:
        if not self._room.acquire(blocking=False):
            return None
        work = self._score(order) if order.given else self._sample(order)
        result = asyncio.run_coroutine_threadsafe(work, self._loop)
        result.add_done_callback(lambda _: self._room.release())
        return result

    async def _sample(self, order: Order) -> list[Candidate]:
        sampling = {
            "temperature",
            "top_p",
            "top_k",
            "min_p",
            "presence_penalty",
            "frequency_penalty",
        }
        choices = await self._ask(
            **order.params.model_dump(include=sampling),
            **({} if order.seed is None else {"seed": order.seed % 2**31}),  # Each adds its index.
            prompt=order.prompt,
            n=order.candidates,
            max_tokens=order.steps,
            ignore_eos=order.full_length,
            stop=[] if order.full_length else order.stopping_words,
            stop_token_ids=[] if order.full_length else sorted(self._end_tokens),
            skip_special_tokens=False,  # Stopping words match these too.
            spaces_between_special_tokens=False,
        )
        return [self._candidate(choice, order) for choice in choices]

    async def _score(self, order: Order) -> list[Candidate]:
        prompts = [order.prompt + given for given in order.given]
        choices = await self._ask(prompt=prompts, echo=True, max_tokens=0, return_token_ids=True)
        candidates = []
        for choice, given in zip(choices, order.given, strict=True):
            scores = _log_probabilities(choice)[len(order.prompt) :]
            if len(scores) != len(given):
                raise ReplicaError(
                    "The engine does not echo log-probabilities, so it cannot rank given texts.",
                    "Name a reward model.",
                )
            text = self.tokenizer.decode(given).strip()
            candidates.append(
                Candidate(text=text, score=fmean(scores), tokens=len(given), finish="stop")
            )
        return candidates

    def _candidate(self, choice: dict[str, Any], order: Order) -> Candidate:
        scores, before_stop = (
            _log_probabilities(choice),
            cut_at_stop(choice["text"], order.stopping_words),
        )
        text = choice["text"] if before_stop is None else before_stop
        return Candidate(
            text=tidy(text, self.tokenizer.special_spellings()),
            score=fmean(scores or [0.0]),  # Some servers give none for a stopping word.
            tokens=len(scores),
            finish="length" if choice["finish_reason"] == "length" else "stop",
        )

    async def _ask(self, **fields: object) -> list[dict[str, Any]]:
        body = {"model": SERVED_NAME, "logprobs": 1, **fields}
        try:
            response = await self._http.post("/v1/completions", json=body)
        except httpx.TransportError as error:
            raise ReplicaError(f"The engine does not answer: {first_line(error)}") from None
        if response.is_error:
            try:
                said = response.json()["error"]["message"]
            except (ValueError, KeyError, TypeError):
                said = f"It answered {response.status_code}."
            raise ReplicaError(f"The model could not generate: {said}")
        return sorted(response.json()["choices"], key=lambda choice: choice["index"])


def _log_probabilities(choice: dict[str, Any]) -> list[float]:
    """vLLM answers in the shape of OpenAI's completions, and llama.cpp in that of its chats."""
    found = choice.get("logprobs") or {}
    return found.get("token_logprobs") or [each["logprob"] for each in found.get("content", ())]
