"""The judge's client for any OpenAI-compatible chat endpoint."""

import json
import re
import time
from collections.abc import Callable
from typing import Any

import httpx
import tenacity
from pydantic import SecretStr

from domain.errors import InvalidInput, PaddockError, first_line

MAX_WAIT_SECONDS = 900  # the longest that one question waits on rate limits
_CHECK_SETTINGS = "Check the settings judge_url, judge_model and judge_key."
_RESUME = "Run it again later: it resumes where it stopped."
_QUESTION_REFUSED = re.compile(r"content.(filter|policy|management)|context.(length|size|window)")
_BACKOFF = tenacity.wait_exponential(multiplier=2, max=60)


class _RateLimited(PaddockError):
    def __init__(self, cause: str, retry_after: float | None) -> None:
        super().__init__(cause, _RESUME)
        self.retry_after = retry_after


class ChatEndpoint:
    """Shared by threads. A rate limit on one of them pauses all."""

    def __init__(self, url: str, model: str, key: SecretStr | None, timeout: float) -> None:
        from blocks.openai_client import EndpointClient  # Only judge runs pay for this import.

        given = httpx.URL(url)
        path = given.path.rstrip("/").removesuffix("/chat/completions")
        self.name = f"{model} at {given.netloc.decode()}{path}"  # without any credentials
        self._model = model
        self._key = key.get_secret_value().strip() if key else ""
        self._client = EndpointClient(str(given.copy_with(path=path)), self._key, timeout)
        self._sampling = {"temperature": 0, "max_tokens": 4096}
        self._paused_until = 0.0

    def ask(self, messages: list[dict[str, str]], waiting: Callable[[str], None]) -> str:
        """Return the answer, which is empty if it was cut off or this question was refused."""
        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception_type(_RateLimited),
            wait=_rate_limit_delay,
            stop=tenacity.stop_before_delay(MAX_WAIT_SECONDS),
            sleep=self._pause_all_threads,
            before=lambda _: self._wait_while_paused(waiting),
            reraise=True,
        )
        try:
            return retrying(self._request, messages)
        except _RateLimited as error:
            raise PaddockError(error.cause, error.remedy) from None

    def _pause_all_threads(self, seconds: float) -> None:
        self._paused_until = max(self._paused_until, time.monotonic() + seconds)

    def _wait_while_paused(self, waiting: Callable[[str], None]) -> None:
        while (left := self._paused_until - time.monotonic()) > 0:
            waiting(f"the judge is rate limited: retrying in {left:.0f} s")
            time.sleep(min(left, 1))

    def _request(self, messages: list[dict[str, str]]) -> str:
        from openai import APIConnectionError, APIStatusError

        from blocks.openai_client import is_rate_limit

        sampling = self._sampling
        body = {"model": self._model, "messages": messages, **sampling}
        try:
            return _content(self._client.complete(body))
        except (json.JSONDecodeError, UnicodeDecodeError):
            raise _not_a_completion() from None
        except APIConnectionError as error:
            reason = self._redact(first_line(error.__cause__ or error))
            raise PaddockError(
                f"The judge cannot be reached: {reason}", f"{_CHECK_SETTINGS} {_RESUME}"
            ) from None
        except APIStatusError as error:
            response = error.response

        status, text = response.status_code, response.text
        cause = f"The judge answered {status}: {self._redact(text)}"
        if is_rate_limit(response) and "insufficient_quota" not in text:
            raise _RateLimited(cause, self._client.retry_after(response))
        if status == 400 and any(name in text for name in sampling):
            # Reasoning models reject these parameters.
            self._sampling = {name: sampling[name] for name in sampling if name not in text}
            return self._request(messages)
        if status == 413 or (status in (400, 422) and _QUESTION_REFUSED.search(text.lower())):
            return ""
        if status == 408 or status >= 500:
            raise PaddockError(cause, f"{_CHECK_SETTINGS} {_RESUME}")
        raise InvalidInput(cause, _CHECK_SETTINGS)

    def _redact(self, text: str) -> str:
        """Shorten `text` to one line, without the key."""
        if self._key:
            text = text.replace(self._key, "***")
        return " ".join(text.split())[:300]


def _rate_limit_delay(state: tenacity.RetryCallState) -> float:
    error = state.outcome.exception() if state.outcome else None
    if isinstance(error, _RateLimited) and error.retry_after is not None:
        return max(0.1, error.retry_after)
    return _BACKOFF(state)


def _content(completion: Any) -> str:
    """The library does not validate responses, so `completion` may be anything."""
    try:
        choice = completion.choices[0]
        content = choice.message.content
    except (LookupError, TypeError, AttributeError):
        raise _not_a_completion() from None
    if choice.finish_reason == "length" or not isinstance(content, str):
        return ""
    return content


def _not_a_completion() -> InvalidInput:
    return InvalidInput("The judge's response is not a chat completion.", _CHECK_SETTINGS)
