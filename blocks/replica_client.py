"""Talks to a replica in the KServe V1 protocol."""

from functools import cache

import httpx

from domain.conversation import ReplicaHealth, ReplicaRequest, Reply
from domain.errors import Interrupted, ReplicaError, Restarting, from_http_status


class ReplicaClient:
    def __init__(self, address: str, name: str, timeout: float, key: str | None = None) -> None:
        self._headers = {"Authorization": f"Bearer {key}"} if key else {}
        self._url, self._timeout = f"{address}/v1/models/{name}", timeout

    def health(self) -> ReplicaHealth | None:
        """None until the replica can answer."""
        try:
            response = _http().get(self._url, timeout=10)
        except httpx.TransportError:
            return None
        return ReplicaHealth.model_validate_json(response.content) if response.is_success else None

    def predict(self, request: ReplicaRequest) -> Reply:
        body = {"instances": [request.model_dump(mode="json")]}
        try:
            response = _http().post(
                f"{self._url}:predict",
                json=body,
                headers=self._headers,
                timeout=httpx.Timeout(self._timeout, connect=5),
            )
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


@cache
def _http() -> httpx.Client:
    return httpx.Client(trust_env=False, limits=httpx.Limits(max_connections=None))
