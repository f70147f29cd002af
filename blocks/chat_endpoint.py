"""Asks any OpenAI-compatible chat endpoint, at the pace that it allows."""

import re
import time
from collections.abc import Callable
from contextlib import suppress
from email.utils import parsedate_to_datetime
from typing import Any

import httpx
from pydantic import SecretStr

from domain.errors import InvalidInput, PaddockError, first_line

MAX_WAIT_SECONDS = 900  # seconds that one question may spend on being told to wait
TRIES = 7  # against other failures that may pass
_CHECK = "Check the settings judge_url, judge_model and judge_key."
_THIS_QUESTION = re.compile(r"content.(filter|policy|management)|context.(length|size|window)")


class ChatEndpoint:
    """Threads share one. A 429 to any of them pauses all."""

    def __init__(self, url: str, model: str, key: SecretStr | None, timeout: float) -> None:
        given = httpx.URL(url)
        path = given.path.rstrip("/").removesuffix("/chat/completions")
        self._url = given.copy_with(path=f"{path}/chat/completions")
        self.name = f"{model} at {given.netloc.decode()}{path}"  # without any credentials
        self._model, self._key = model, key.get_secret_value().strip() if key else ""
        headers = {"Authorization": f"Bearer {self._key}"} if self._key else {}
        self._http = httpx.Client(headers=headers, timeout=timeout)
        self._tuning = {"temperature": 0, "max_tokens": 4096}
        self._quiet_until = 0.0

    def ask(self, messages: list[dict[str, str]], waiting: Callable[[str], None]) -> str:
        """The answer. It is empty if it was cut off, or if this one question was refused."""
        deadline, failures, pauses = time.monotonic() + MAX_WAIT_SECONDS, 0, 0
        while True:
            while (left := self._quiet_until - time.monotonic()) > 0:
                waiting(f"the judge asked for a pause: {left:.0f} s to go")
                time.sleep(min(left, 1))
            tuning = self._tuning
            try:
                body = {"model": self._model, "messages": messages, **tuning}
                response = self._http.post(self._url, json=body)
            except httpx.TransportError as error:
                problem = f"The judge cannot be reached: {self._clean(first_line(error))}"
            else:
                status, text = response.status_code, response.text
                if response.is_success:
                    return _content(response)
                problem = f"The judge answered {status}: {self._clean(text)}"
                if _asks_for_a_pause(response):
                    pauses += 1
                    until = time.monotonic() + _retry_after(response, min(2.0**pauses, 60))
                    if until > deadline:
                        raise PaddockError(problem, "Run it again later: it goes on from here.")
                    self._quiet_until = max(self._quiet_until, until)
                    continue
                if status == 400 and any(name in text for name in tuning):  # Reasoning models do.
                    self._tuning = {name: tuning[name] for name in tuning if name not in text}
                    continue
                if status == 413 or (status in (400, 422) and _THIS_QUESTION.search(text.lower())):
                    return ""
                if status < 500 and status != 408:
                    raise InvalidInput(problem, _CHECK)
            if (failures := failures + 1) == TRIES:
                raise PaddockError(problem, f"{_CHECK} Another run goes on from here.")
            time.sleep(2**failures / 4)

    def _clean(self, text: str) -> str:
        return " ".join((text.replace(self._key, "***") if self._key else text).split())[:300]


def _content(response: httpx.Response) -> str:
    try:
        choice: Any = response.json()["choices"][0]
        content, finish = choice["message"].get("content"), choice.get("finish_reason")
    except (ValueError, LookupError, TypeError, AttributeError):
        raise InvalidInput("The judge's answer is no chat completion.", _CHECK) from None
    return content if isinstance(content, str) and finish != "length" else ""


def _asks_for_a_pause(response: httpx.Response) -> bool:
    if response.status_code == 429:
        return "insufficient_quota" not in response.text
    return response.status_code == 503 and "Retry-After" in response.headers


def _retry_after(response: httpx.Response, otherwise: float) -> float:
    said = response.headers.get("Retry-After", "")
    with suppress(ValueError):
        return max(0.1, float(said))
    with suppress(ValueError):
        return max(0.1, parsedate_to_datetime(said).timestamp() - time.time())
    return otherwise
