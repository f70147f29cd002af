"""The CLI's way to a running platform."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from urllib.parse import quote

import httpx

from blocks.host.secret_files import ADMIN_KEY, read_secret
from blocks.settings import Settings
from domain.chat.conversation import ChatReply, ChatRequest
from domain.errors import InvalidInput, PaddockError, Unauthenticated, Unavailable, from_http_status
from domain.submission.record import Info, Record
from domain.submission.submission import LogLine
from paddock.local.launcher import URL_FILE

PAGE = 100


class Client:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        url_file = settings.home / URL_FILE
        self._url = settings.url or (url_file.read_text() if url_file.exists() else None)
        if self._url is None:
            raise PaddockError(
                f"No platform runs in {settings.home}.",
                "Start one with `paddock up`, or set PADDOCK_URL and PADDOCK_KEY.",
            )
        # This home's admin key is never sent to another platform.
        own = url_file.exists() and url_file.read_text() == self._url.rstrip("/")
        key = settings.key or (read_secret(settings.home, ADMIN_KEY) if own else None)
        if key is None:
            raise Unauthenticated(f"There is no key for {self._url}.", "Set PADDOCK_KEY.")
        secret = key.get_secret_value().strip()
        if not (secret.isascii() and secret.isprintable()):
            raise InvalidInput("PADDOCK_KEY holds characters that no key has.")
        self._http = httpx.Client(
            base_url=self._url,
            headers={"Authorization": f"Bearer {secret}"},
            timeout=httpx.Timeout(settings.request_timeout + 30, connect=10),
            trust_env=not own,
        )

    def call(self, method: str, path: str, body: object = None, **query: int | str) -> Any:
        """A body of bytes is sent as it is, and any other as JSON."""
        content, json = (body, None) if isinstance(body, bytes) else (None, body)
        with self._reaching():
            response = self._http.request(method, path, content=content, json=json, params=query)
            return _checked(response).json()

    def poll(self, path: str, **query: int | str) -> Any:
        """A GET for one who follows work, which goes on while the platform is busy."""
        deadline = time.monotonic() + self._settings.request_timeout
        while True:
            try:
                return self.call("GET", path, **query)
            except Unavailable:
                if time.monotonic() > deadline:
                    raise
                time.sleep(2)

    def download(self, path: str, **query: str) -> Iterator[bytes]:
        with self._reaching(), self._http.stream("GET", path, params=query) as response:
            yield from _checked(response).iter_bytes()

    def sign_in_link(self) -> str:
        path: str = self.call("POST", "/sign-in-links")["path"]
        return f"{str(self._url).rstrip('/')}{path}"

    def submit(self, spec: dict[str, Any]) -> Record:
        return Record(**self.call("POST", "/models/submit", spec))

    def act(self, submission_id: str, action: str, body: object = None) -> Record:
        return Record(**self.call("POST", path_of(submission_id, action), body))

    def info(self, submission_id: str) -> Info:
        return Info(**self.call("GET", path_of(submission_id)))

    def records(self) -> list[Record]:
        found: list[Record] = []
        while page := self.call("GET", "/submissions", limit=PAGE, offset=len(found)):
            found += (Record(**row) for row in page)
        return found

    def follow_log(self, submission_id: str) -> Iterator[LogLine]:
        with self._reaching(), self._http.stream("GET", path_of(submission_id, "logs")) as events:
            for line in _checked(events).iter_lines():
                if line.startswith("data: "):
                    yield LogLine.model_validate_json(line.removeprefix("data: "))

    def chat(
        self, submission_id: str, request: ChatRequest, waiting: Callable[[str], object] = str
    ) -> ChatReply:
        """Waits for a replica that is waking or busy."""
        deadline = time.monotonic() + self._settings.replica_start_timeout
        body = request.model_dump(mode="json")
        while True:
            try:
                return ChatReply(**self.call("POST", path_of(submission_id, "chat"), body))
            except Unavailable as error:
                if time.monotonic() > deadline:
                    raise
                waiting(error.cause.removesuffix(" Try again in a moment."))
                time.sleep(1)

    @contextmanager
    def _reaching(self) -> Iterator[None]:
        try:
            yield
        except httpx.TransportError as error:
            raise PaddockError(
                f"The platform at {self._url} does not answer ({error}).",
                "Start it with `paddock up`, or check PADDOCK_URL.",
            ) from None


def path_of(submission_id: str, action: str = "") -> str:
    if not submission_id.strip("."):
        raise InvalidInput(f"{submission_id!r} is not a submission id.")
    return f"/models/{quote(submission_id, safe='')}/{action}".rstrip("/")


def _checked(response: httpx.Response) -> httpx.Response:
    if response.is_success:
        return response
    response.read()
    try:
        message = response.json()["error"]["message"]
    except (ValueError, KeyError, TypeError):
        message = f"{response.url} answered {response.status_code}. Is that a Paddock platform?"
    raise from_http_status(response.status_code, message, otherwise=PaddockError)
