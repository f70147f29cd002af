"""Kubernetes API calls that return plain dictionaries and raise Paddock's errors."""

import json
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from typing import Any

from kubernetes import client, config
from urllib3.exceptions import HTTPError

from domain.errors import Conflict, NotFound, Outage, PaddockError, first_line

Object = dict[str, Any]


@cache
def connection() -> client.ApiClient:
    """Uses the pod's service account, or the kubeconfig outside a pod."""
    settings = client.Configuration()
    try:
        config.load_incluster_config(settings)
    except config.ConfigException:
        try:
            config.load_kube_config(client_configuration=settings)
        except config.ConfigException as error:
            raise PaddockError(
                f"No Kubernetes cluster is configured: {first_line(error)}",
                "Run this in one of Paddock's pods, or set KUBECONFIG.",
            ) from None
    settings.connection_pool_maxsize = 32
    return client.ApiClient(settings)


def call(method: Callable[..., Any], *args: object, **options: object) -> Object:
    result: Object = json.loads(call_raw(method, *args, **options))
    return result


def call_raw(method: Callable[..., Any], *args: object, **options: object) -> bytes:
    try:
        response = method(*args, **options, _preload_content=False, _request_timeout=30)
        content: bytes = response.data
    except client.ApiException as error:
        raise _from_status(error.status or 503, error.body or error.reason or "") from None
    except HTTPError as error:
        raise Outage(f"Kubernetes cannot be reached: {first_line(error)}") from None
    if response.status >= 400:
        raise _from_status(response.status, content)
    return content


def pods(namespace: str, selector: str) -> list[Object]:
    """Newest first."""
    core = client.CoreV1Api(connection())
    found = call(core.list_namespaced_pod, namespace, label_selector=selector)["items"]
    return sorted(found, key=lambda pod: pod["metadata"]["creationTimestamp"], reverse=True)


def _from_status(status: int, body: str | bytes) -> PaddockError:
    message = body.decode(errors="replace") if isinstance(body, bytes) else body
    with suppress(ValueError, KeyError):
        message = json.loads(message)["message"]
    cause = f"Kubernetes answered {status}: {message.strip().rstrip('.')}."
    if status == 404:
        return NotFound(cause)
    if status == 409:
        return Conflict(cause)
    if status == 429 or status >= 500:
        return Outage(cause)
    return PaddockError(cause, "`paddock doctor` checks the cluster's set-up.")
