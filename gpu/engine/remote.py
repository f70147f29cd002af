"""An engine backed by an OpenAI-compatible completions server, such as vLLM."""

import asyncio
import threading
from concurrent.futures import Future
from contextlib import suppress
from pathlib import Path
from statistics import fmean
from typing import Any

import httpx

from domain.chat.conversation import Candidate
from domain.chat.replies import clean_reply, cut_at_stop
from domain.errors import ReplicaError, first_line
from gpu.engine.base import MAX_WAITING, BaseEngine
from gpu.engine.generation import GenerationRequest

SERVED_NAME = "model"
_SAMPLING = {"temperature", "top_p", "top_k", "min_p", "presence_penalty", "frequency_penalty"}


class RemoteEngine(BaseEngine):
    """Sends token ids, so that user text can never become a control token."""

    def __init__(self, folder: Path, socket: Path, max_waiting: int = 2 * MAX_WAITING) -> None:
        super().__init__(folder)
        # No keep-alive: the server may close an idle connection just as it is reused.
        limits = httpx.Limits(max_connections=None, max_keepalive_connections=0)
        transport = httpx.AsyncHTTPTransport(uds=str(socket), limits=limits)
        self._http = httpx.AsyncClient(transport=transport, base_url="http://engine", timeout=None)
        self._queue_capacity = threading.BoundedSemaphore(max_waiting)
        self._loop = asyncio.new_event_loop()
        threading.Thread(target=self._loop.run_forever, name="engine", daemon=True).start()

    async def step_seconds(self) -> float:
        """Block until the server answers its health check. It monitors its own steps."""
        check = asyncio.run_coroutine_threadsafe(self._http.get("/health"), self._loop)
        with suppress(httpx.TransportError):  # If it has exited, this process exits too.
            await asyncio.wrap_future(check)
        return 0

    def close(self) -> None:
        asyncio.run_coroutine_threadsafe(self._http.aclose(), self._loop).result()
        self._loop.call_soon_threadsafe(self._loop.stop)

    def _enqueue(self, request: GenerationRequest) -> Future[list[Candidate]] | None:
        if not self._queue_capacity.acquire(blocking=False):
            return None
        work = self._score(request) if request.forced else self._sample(request)
        result = asyncio.run_coroutine_threadsafe(work, self._loop)
        result.add_done_callback(lambda _: self._queue_capacity.release())
        return result

    async def _sample(self, request: GenerationRequest) -> list[Candidate]:
        seed = {}
        if request.seed is not None:
            seed["seed"] = request.seed % 2**31  # Each candidate adds its index, so leave room.
        choices = await self._complete(
            **request.params.model_dump(include=_SAMPLING),
            **seed,
            prompt=request.prompt,
            n=request.num_candidates,
            max_tokens=request.max_steps,
            ignore_eos=request.full_length,
            stop=[] if request.full_length else request.stopping_words,
            stop_token_ids=[] if request.full_length else sorted(self._end_tokens),
            skip_special_tokens=False,  # Stopping words match these too.
            spaces_between_special_tokens=False,
        )
        return [self._candidate(choice, request) for choice in choices]

    async def _score(self, request: GenerationRequest) -> list[Candidate]:
        prompts = [request.prompt + forced for forced in request.forced]
        choices = await self._complete(
            prompt=prompts, echo=True, max_tokens=0, return_token_ids=True
        )
        candidates = []
        for choice, forced in zip(choices, request.forced, strict=True):
            scores = _log_probabilities(choice)[len(request.prompt) :]
            if len(scores) != len(forced):
                raise ReplicaError(
                    "The engine does not echo log-probabilities, so it cannot rank given texts.",
                    "Set reward_repo to a reward model.",
                )
            text = self.tokenizer.decode(forced).strip()
            candidates.append(
                Candidate(text=text, score=fmean(scores), tokens=len(forced), finish="stop")
            )
        return candidates

    def _candidate(self, choice: dict[str, Any], request: GenerationRequest) -> Candidate:
        scores = _log_probabilities(choice)
        before_stop = cut_at_stop(choice["text"], request.stopping_words)
        text = choice["text"] if before_stop is None else before_stop
        return Candidate(
            text=clean_reply(text, self.tokenizer.special_tokens()),
            score=fmean(scores or [0.0]),  # Some servers return none for a stopping word.
            tokens=len(scores),
            finish="length" if choice["finish_reason"] == "length" else "stop",
        )

    async def _complete(self, **fields: object) -> list[dict[str, Any]]:
        body = {"model": SERVED_NAME, "logprobs": 1, **fields}
        try:
            response = await self._http.post("/v1/completions", json=body)
        except httpx.TransportError as error:
            raise ReplicaError(f"The engine is unreachable: {first_line(error)}") from None
        if response.is_error:
            try:
                message = response.json()["error"]["message"]
            except (ValueError, KeyError, TypeError):
                message = f"The engine returned HTTP {response.status_code}."
            raise ReplicaError(f"The model could not generate: {message}")
        return sorted(response.json()["choices"], key=lambda choice: choice["index"])


def _log_probabilities(choice: dict[str, Any]) -> list[float]:
    """vLLM uses OpenAI's completions format for these, and llama.cpp uses the chat format."""
    found = choice.get("logprobs") or {}
    return found.get("token_logprobs") or [each["logprob"] for each in found.get("content", ())]
