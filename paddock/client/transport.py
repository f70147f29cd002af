"""Finds the platform, and turns HTTP failures into Paddock's errors."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple
from urllib.parse import quote

import httpx2
from tenacity import RetryCallState, Retrying, retry_if_exception_type, stop_after_delay, wait_fixed

from blocks.host.secret_files import ADMIN_KEY, read_secret
from blocks.settings import Settings
from domain.errors import InvalidInput, PaddockError, Unauthenticated, Unavailable, from_http_status
from paddock.local.launcher import URL_FILE


class Unreachable(PaddockError):
    """The connection failed, before or during a response."""


class Address(NamedTuple):
    url: str
    key: str
    is_local: bool


def find_platform(settings: Settings, url: str | None, key: str | None) -> Address:
    """The arguments come first, then the settings, then the platform that runs in the home."""
    url_file = settings.home / URL_FILE
    local_url = url_file.read_text() if url_file.exists() else None
    url = (url or settings.url or local_url or "").rstrip("/")
    if not url:
        raise PaddockError(
            f"No platform is running in {settings.home}.",
            "Start one with `paddock up`, or set PADDOCK_URL and PADDOCK_KEY.",
        )
    is_local = url == local_url
    if not key:
        # This home's admin key is never sent to another platform.
        secret = settings.key or (read_secret(settings.home, ADMIN_KEY) if is_local else None)
        if secret is None:
            raise Unauthenticated(f"There is no key for {url}.", "Set PADDOCK_KEY.")
        key = secret.get_secret_value()
    key = key.strip()
    if not (key.isascii() and key.isprintable()):
        raise InvalidInput("PADDOCK_KEY contains invalid characters.", "Copy the key again.")
    return Address(url, key, is_local)


def submission_path(submission_id: str, action: str = "") -> str:
    if not submission_id.strip("."):
        raise InvalidInput(f"{submission_id!r} is not a submission id.")
    return f"/models/{quote(submission_id, safe='')}/{action}".rstrip("/")


def while_unavailable(seconds: float, waiting: Callable[[str], object] = str) -> Retrying:
    """Retries a call while the platform is busy or a replica wakes. `waiting` gets the reason."""

    def report(state: RetryCallState) -> None:
        assert state.outcome is not None
        waiting(str(state.outcome.exception()).removesuffix(" Try again in a moment."))

    return Retrying(
        retry=retry_if_exception_type(Unavailable),
        stop=stop_after_delay(seconds),
        wait=wait_fixed(1),
        before_sleep=report,
        reraise=True,
    )


@contextmanager
def connection_errors(url: str) -> Iterator[None]:
    try:
        yield
    except httpx2.TransportError as error:
        raise Unreachable(
            f"Cannot reach the platform at {url} ({error}).",
            "Start it with `paddock up`, or check PADDOCK_URL.",
        ) from None


def raise_for_status(response: httpx2.Response) -> httpx2.Response:
    if response.is_success:
        return response
    response.read()
    try:
        message = response.json()["error"]["message"]
    except (ValueError, KeyError, TypeError):
        message = f"{response.url} returned {response.status_code}. Is that a Paddock platform?"
    raise from_http_status(response.status_code, message, otherwise=PaddockError)
