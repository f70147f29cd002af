"""A model at an OpenAI-compatible endpoint, with retries. Judges and submissions both use it."""

import asyncio
import re
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from pydantic import SecretStr

from blocks.openai_client import OnProgress, OpenAIClient
from domain.deployment.endpoint_address import Address
from domain.errors import (
    EndpointDown,
    EndpointFailure,
    EndpointFault,
    EndpointRateLimited,
    EndpointRejected,
    EndpointTimeout,
    EndpointUnreachable,
    InvalidInput,
    PaddockError,
)
from domain.formats.chat_completion import Completion

MAX_WAIT_SECONDS = 900  # the longest that a flow's request waits on rate limits
MAX_BACKOFF_SECONDS = 60
_CHECK_SETTINGS = "Check the settings judge_url, judge_model and judge_key."
_RESUME = "Run it again later: it resumes where it stopped."
_QUESTION_REFUSED = re.compile(r"content.(filter|policy|management)|context.(length|size|window)")
_JUDGE_SAMPLING = {"temperature": 0, "max_tokens": 4096}

Waiting = Callable[[str], None]  # gets the reason for a wait, every second


class RetryPolicy(NamedTuple):
    delays: Sequence[float]  # before each retry of a request that failed
    max_wait: float = MAX_WAIT_SECONDS  # on rate limits, in all
    timeouts: int = 1  # how many are retried


class RetryingClient:
    """Shared by threads and by event loops. A rate limit on one request pauses all."""

    def __init__(self, client: OpenAIClient, optional: Sequence[str]) -> None:
        """A field in `optional` is left out of all requests, once the server has rejected it."""
        self.dropped: set[str] = set()
        self._client = client
        self._optional = optional
        self._length_field = "max_tokens"
        self._paused_until = 0.0
        self._pause_cause = ""

    async def complete(
        self,
        body: Mapping[str, Any],
        policy: RetryPolicy,
        waiting: Waiting,
        on_progress: OnProgress | None = None,
    ) -> Completion:
        """A stream that has begun is not retried, since that would repeat its start."""
        has_text = False

        def forward(text: str) -> None:
            nonlocal has_text
            has_text = has_text or bool(text)
            if on_progress:
                on_progress(text)

        deadline = time.monotonic() + policy.max_wait
        backoffs = _backoffs()
        delays = list(policy.delays)
        timeouts = 0
        while True:
            await self._wait_while_paused(deadline, waiting)
            try:
                return await self._complete(body, forward)
            except EndpointRateLimited as error:
                seconds = next(backoffs) if error.retry_after is None else error.retry_after
                if seconds > MAX_WAIT_SECONDS:  # Such a pause would outlast a raised quota.
                    raise
                self._pause(max(0.1, seconds), error.cause)
            except (EndpointFault, EndpointUnreachable) as error:
                if isinstance(error, EndpointTimeout):
                    timeouts += 1
                if has_text or not delays or timeouts > policy.timeouts:
                    raise
                await _sleep(delays.pop(0), error.cause, waiting)

    async def _complete(self, body: Mapping[str, Any], on_progress: OnProgress) -> Completion:
        """Send the request, and send it again if the server rejects a field that can change."""
        dropped = set(self.dropped)
        length_field = self._length_field
        while True:
            renamed = {length_field if name == "max_tokens" else name: body[name] for name in body}
            sent = {name: value for name, value in renamed.items() if name not in dropped}
            try:
                completion = await self._client.complete(sent, on_progress)
                break
            except EndpointRejected as error:
                named = {name for name in self._optional if name in sent and error.names(name)}
                if "max_tokens" in sent and error.names("max_completion_tokens"):
                    length_field = "max_completion_tokens"  # as OpenAI's newer models demand
                elif named:
                    dropped |= named
                else:
                    raise
        # Kept only now, because an error may name a field that was not its cause.
        self.dropped = self.dropped | dropped
        self._length_field = length_field
        return completion

    def _pause(self, seconds: float, cause: str) -> None:
        self._pause_cause = cause
        self._paused_until = max(self._paused_until, time.monotonic() + seconds)

    async def _wait_while_paused(self, deadline: float, waiting: Waiting) -> None:
        while (left := self._paused_until - time.monotonic()) > 0:
            if self._paused_until > deadline:
                raise EndpointRateLimited(self._pause_cause, retry_after=left)
            await _sleep(left, self._pause_cause, waiting)


class ChatEndpoint:
    """The judge. Shared by threads."""

    def __init__(self, url: str, model: str, key: SecretStr | None, timeout: float) -> None:
        client = OpenAIClient(Address(url=url, api_key=key), timeout, "The judge")
        self.name = f"{model} at {client.location}"
        self._model = model
        # Reasoning models reject these parameters.
        self._client = RetryingClient(client, optional=(*_JUDGE_SAMPLING, "max_completion_tokens"))

    def ask(self, messages: list[dict[str, str]], waiting: Waiting) -> str:
        """Return the answer, which is empty if it was cut off or this question was refused."""
        body = {"model": self._model, "messages": messages, **_JUDGE_SAMPLING}
        policy = RetryPolicy(delays=(0.5, 1, 2, 4, 8, 8))
        try:
            completion = asyncio.run(self._client.complete(body, policy, waiting))
        except EndpointFailure as error:
            if _is_about_the_question(error):
                return ""
            raise _with_remedy(error) from None
        return "" if completion.finish_reason == "length" else completion.text


def _is_about_the_question(error: EndpointFailure) -> bool:
    if not isinstance(error, EndpointRejected):
        return False
    return error.status == 413 or bool(_QUESTION_REFUSED.search(error.body.lower()))


def _with_remedy(error: EndpointFailure) -> PaddockError:
    """Not an `EndpointFailure`, which a flow would take for a contestant's."""
    if isinstance(error, EndpointRateLimited):
        return PaddockError(error.cause, _RESUME)
    if type(error) in (EndpointDown, EndpointRejected):
        return InvalidInput(error.cause, _CHECK_SETTINGS)
    return PaddockError(error.cause, f"{_CHECK_SETTINGS} {_RESUME}")


def _backoffs() -> Iterator[float]:
    seconds = 2
    while True:
        yield seconds
        seconds = min(2 * seconds, MAX_BACKOFF_SECONDS)


async def _sleep(seconds: float, cause: str, waiting: Waiting) -> None:
    end = time.monotonic() + seconds
    while (left := end - time.monotonic()) > 0:
        waiting(f"retrying in {left:.0f} s. {cause}")
        await asyncio.sleep(min(left, 1))
