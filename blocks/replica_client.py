"""A client for replicas, using the KServe V1 protocol."""

import asyncio
from functools import cache
from typing import NoReturn

import httpx

from blocks.concurrency import first
from domain.chat.conversation import ReplicaHealth, ReplicaRequest, Reply
from domain.errors import Interrupted, ReplicaError, Restarting, Unresponsive, from_http_status

PROBE_INTERVAL = 5  # seconds between health checks while a request is in flight
PROBE_TIMEOUT = 15  # Even a busy replica answers a health check immediately.


class ReplicaClient:
    def __init__(self, address: str, name: str, timeout: float, key: str | None = None) -> None:
        self._headers = {"Authorization": f"Bearer {key}"} if key else {}
        self.url = f"{address}/v1/models/{name}"
        self._timeout = timeout

    def health(self) -> ReplicaHealth | None:
        """None until the replica can answer."""
        try:
            return asyncio.run(self.probe())
        except Unresponsive:
            return None

    async def probe(self, timeout: float | None = None) -> ReplicaHealth | None:
        """Like `health`, but raises `Unresponsive` if the replica or its engine has hung."""
        try:
            async with _client(httpx.Timeout(timeout or PROBE_TIMEOUT)) as http:
                response = await http.get(self.url)
        except httpx.TimeoutException:
            raise _unresponsive("The replica does not answer.") from None
        except httpx.TransportError:
            return None
        if not response.is_success:
            return None
        health = ReplicaHealth.model_validate_json(response.content)
        if health.step_seconds > self._timeout:
            raise _unresponsive(f"The replica's engine has hung for {health.step_seconds:.0f} s.")
        return health

    async def predict(self, request: ReplicaRequest) -> Reply:
        """Cancelling it closes the connection, and the replica then drops the work."""
        return await first(self._post(request), self._watch())

    async def _watch(self) -> NoReturn:
        while True:
            await asyncio.sleep(PROBE_INTERVAL)
            await self.probe()

    async def _post(self, request: ReplicaRequest) -> Reply:
        body = {"instances": [request.model_dump(mode="json")]}
        try:
            async with _client(httpx.Timeout(self._timeout, connect=PROBE_TIMEOUT)) as http:
                response = await http.post(f"{self.url}:predict", json=body, headers=self._headers)
        except (httpx.ConnectError, httpx.ConnectTimeout):  # Its pod is being replaced.
            raise Restarting("The replica is restarting.", "Try again in a moment.") from None
        except httpx.TimeoutException:
            raise ReplicaError(
                f"The replica did not answer within {self._timeout:g} s.",
                "Lower best_of or the token limits, or raise the setting request_timeout.",
            ) from None
        except httpx.TransportError:
            raise Interrupted("The replica closed the connection without an answer.") from None
        if response.is_success:
            return Reply.model_validate(response.json()["predictions"][0])
        try:
            message = response.json()["error"]
        except (ValueError, KeyError):
            message = f"The replica answered {response.status_code}."
        raise from_http_status(response.status_code, message, otherwise=ReplicaError)


def _unresponsive(cause: str) -> Unresponsive:
    return Unresponsive(cause, "It will be restarted. Try again in a moment.")


def _client(timeout: httpx.Timeout) -> httpx.AsyncClient:
    """A new client per request: a pool belongs to one event loop, and slows down as it grows."""
    return httpx.AsyncClient(timeout=timeout, verify=_tls(), trust_env=False)


_tls = cache(httpx.create_ssl_context)
