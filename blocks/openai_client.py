"""One request to an OpenAI-compatible chat endpoint. Its replies and errors hold no secret."""

import asyncio
import logging
import os
import re
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from email.utils import parsedate_to_datetime
from functools import cache
from urllib.parse import unquote, urlsplit

import httpx2
from pydantic import ValidationError

from domain.chat.replies import without_partial
from domain.deployment.endpoint_address import MASK, Address, without_secrets
from domain.errors import (
    EndpointDown,
    EndpointFailure,
    EndpointFault,
    EndpointRateLimited,
    EndpointRejected,
    EndpointTimeout,
    EndpointUnreachable,
    first_line,
)
from domain.formats.chat_completion import Chunk, Completion, error_message

CONNECT_TIMEOUT = 10
# llama.cpp answers 500 when a chat template refuses the messages.
_TEMPLATE_ERROR = re.compile(r"jinja|raise_exception|must alternate|role not supported", re.I)

OnProgress = Callable[[str], None]  # gets the whole text so far

logging.getLogger("httpx2").setLevel(logging.WARNING)  # At INFO, it logs each URL.
_tls = cache(httpx2.create_ssl_context)


class OpenAIClient:
    def __init__(self, address: Address, timeout: float, label: str) -> None:
        """`label` is what errors call the server, such as `The judge`."""
        given = httpx2.URL(address.url)
        path = urlsplit(str(given)).path  # `given.path` would turn %2F into a slash.
        path = path.rstrip("/").removesuffix("/chat/completions")
        self.location = address.redact(f"{given.netloc.decode()}{unquote(path)}")
        self._url = given.copy_with(path=f"{path}/chat/completions")
        self._address = address
        self._secrets = address.secrets_in_replies
        self._timeout = timeout
        self._label = label

    async def complete(
        self, body: Mapping[str, object], on_progress: OnProgress | None = None
    ) -> Completion:
        """Raises an `EndpointFailure`. Cancelling it closes the connection."""
        try:
            async with (
                asyncio.timeout(self._timeout),
                self._http() as http,
                http.stream("POST", self._url, json=body) as response,
            ):
                completion = await self._read(response, on_progress)
        except TimeoutError:
            late = f"{self._label} did not answer within {self._timeout:g} s."
            raise EndpointTimeout(late) from None
        except (httpx2.ConnectError, httpx2.ConnectTimeout, httpx2.ProxyError) as error:
            reason = self._quote(_root_cause(error))
            raise EndpointUnreachable(f"{self._label} cannot be reached: {reason}") from None
        except httpx2.HTTPError as error:
            reason = self._quote(first_line(error))
            raise EndpointFault(f"{self._label} broke off its response: {reason}") from None
        except ValidationError:
            raise self._not_a_completion() from None
        return completion.model_copy(
            update={"text": without_secrets(completion.text, self._secrets)}
        )

    def _http(self) -> httpx2.AsyncClient:
        """A new client for each request, because a pool belongs to one event loop."""
        key = self._address.key
        return httpx2.AsyncClient(
            headers={"Authorization": f"Bearer {key}"} if key else {},
            timeout=httpx2.Timeout(None, connect=CONNECT_TIMEOUT),
            follow_redirects=False,
            trust_env=self._url.scheme == "https",  # Without TLS, a proxy would see the key.
            verify=_tls(),
        )

    async def _read(self, response: httpx2.Response, on_progress: OnProgress | None) -> Completion:
        if response.is_success and "text/event-stream" in response.headers.get("Content-Type", ""):
            return await self._read_stream(response, on_progress)
        await response.aread()
        if not response.is_success:
            raise self._failure(response)
        chunk = self._parse(response.text)
        if not chunk.has_message:
            raise self._not_a_completion()
        return Completion().extended(chunk)

    async def _read_stream(
        self, response: httpx2.Response, on_progress: OnProgress | None
    ) -> Completion:
        completion = Completion()
        async for event in httpx2.EventSource(response):
            if event.data == "[DONE]":
                if completion.text:  # Some servers send no finish reason.
                    return completion
                break
            if event.data:
                completion = completion.extended(self._parse(event.data))
            if on_progress:
                text = without_secrets(completion.text, self._secrets)
                on_progress(without_partial(text, self._secrets))
        if completion.finish_reason is None:
            raise EndpointFault(f"{self._label} broke off its response.")
        return completion

    def _parse(self, text: str) -> Chunk:
        chunk = Chunk.model_validate_json(text)
        if chunk.error:
            raise EndpointFault(f"{self._label} sent an error: {self._quote(error_message(text))}")
        return chunk

    def _failure(self, response: httpx2.Response) -> EndpointFailure:
        status = response.status_code
        text = response.text
        cause = (
            f"{self._label} answered {status}: {self._quote(error_message(text)) or 'no reason.'}"
        )
        retry_after = _retry_after(response.headers.get("Retry-After", ""))
        if response.is_redirect:
            return EndpointDown(f"{cause} Redirects are not followed.")
        if status == 429 and "insufficient_quota" in text:
            return EndpointDown(cause)
        if status == 429 or (status == 503 and retry_after is not None):
            return EndpointRateLimited(cause, retry_after=retry_after)
        if status in (400, 413, 422) or (status == 500 and _TEMPLATE_ERROR.search(text)):
            return EndpointRejected(cause, status=status, body=self._address.redact(text))
        if status in (502, 503):
            return EndpointUnreachable(cause)
        if status in (408, 409) or status >= 500:
            return EndpointFault(cause)
        return EndpointDown(cause)

    def _not_a_completion(self) -> EndpointDown:
        return EndpointDown(f"{self._label}'s response is not a chat completion.")

    def _quote(self, text: str) -> str:
        """The server's text on one short line, without even a key that is too short to be safe."""
        text = self._address.redact(text)
        if key := self._address.key:
            text = re.sub(rf"(?<!\w){re.escape(key)}(?!\w)", MASK, text)
        return "".join(filter(str.isprintable, " ".join(text.split())[:300]))


def _root_cause(error: BaseException) -> str:
    """The library only says that all attempts to connect have failed."""
    if isinstance(error, httpx2.ConnectTimeout):
        return f"no connection within {CONNECT_TIMEOUT} s."
    if isinstance(error, ConnectionError) and error.errno:
        return f"{os.strerror(error.errno)}."
    if isinstance(error, BaseExceptionGroup):  # one for each of the host's addresses
        return _root_cause(error.exceptions[0])
    cause = error.__cause__ or error.__context__
    return _root_cause(cause) if cause else first_line(error)


def _retry_after(header: str) -> float | None:
    """The header gives either seconds or a date."""
    if re.fullmatch(r"[0-9]{1,9}(\.[0-9]+)?", header):
        return float(header)
    with suppress(ValueError, OverflowError):
        return max(0, parsedate_to_datetime(header).timestamp() - time.time())
    return None
