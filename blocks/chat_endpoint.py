"""Asks any OpenAI-compatible chat endpoint, at the pace that it allows."""

import time
from collections.abc import Callable
from contextlib import suppress
from email.utils import parsedate_to_datetime
from typing import Any

import httpx
from pydantic import SecretStr

from domain.errors import InvalidInput, PaddockError, first_line

PATIENCE = 900  # seconds that one question may spend on being told to wait
TRIES = 5  # against failures other than that
_CHECK = "Check the settings judge_url, judge_model and judge_key."


class ChatEndpoint:
    """Threads share one. A 429 to any of them pauses all."""

    def __init__(self, url: str, model: str, key: SecretStr | None, timeout: float) -> None:
        self._url = url.rstrip("/").removesuffix("/chat/completions") + "/chat/completions"
        self._model, self._key = model, key.get_secret_value().strip() if key else ""
        headers = {"Authorization": f"Bearer {self._key}"} if self._key else {}
        self._http = httpx.Client(headers=headers, timeout=timeout)
        self._tuning: dict[str, int] = {"temperature": 0, "max_tokens": 1024}
        self._quiet_until = 0.0

    def ask(self, messages: list[dict[str, str]], waiting: Callable[[str], None]) -> str:
        deadline, failures, refusals = time.monotonic() + PATIENCE, 0, 0
        while True:
            while (pause := self._quiet_until - time.monotonic()) > 0:
                waiting(f"the judge asked for a pause: {pause:.0f} s to go")
                time.sleep(min(pause, 1))
            tuning = self._tuning
            try:
                body = {"model": self._model, "messages": messages, **tuning}
                response = self._http.post(self._url, json=body)
            except httpx.TransportError as error:
                problem = f"The judge cannot be reached: {self._clean(first_line(error))}"
            else:
                if response.is_success:
                    return _content(response)
                problem = f"The judge answered {response.status_code}: {self._clean(response.text)}"
                if response.status_code == 429 and "insufficient_quota" not in response.text:
                    refusals += 1
                    until = time.monotonic() + _retry_after(response, min(2.0**refusals, 60))
                    if until > deadline:
                        raise PaddockError(problem, "Run it again later: it goes on from here.")
                    self._quiet_until = max(self._quiet_until, until)
                    continue
                if response.status_code == 400 and any(name in response.text for name in tuning):
                    self._tuning = {}  # Reasoning models refuse both.
                    continue
                if not response.is_server_error:
                    raise InvalidInput(problem, _CHECK)
            if (failures := failures + 1) == TRIES:
                raise PaddockError(problem, f"{_CHECK} Another run goes on from here.")
            time.sleep(2**failures / 4)

    def _clean(self, text: str) -> str:
        return " ".join((text.replace(self._key, "***") if self._key else text).split())[:300]


def _content(response: httpx.Response) -> str:
    try:
        content: Any = response.json()["choices"][0]["message"].get("content")
    except (ValueError, LookupError, TypeError, AttributeError):
        raise InvalidInput("The judge's answer is no chat completion.", _CHECK) from None
    return content if isinstance(content, str) else ""


def _retry_after(response: httpx.Response, otherwise: float) -> float:
    said = response.headers.get("Retry-After", "")
    with suppress(ValueError):
        return max(0.1, float(said))
    with suppress(ValueError):
        return max(0.1, parsedate_to_datetime(said).timestamp() - time.time())
    return otherwise
