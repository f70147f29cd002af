"""The HTTP client that the CLI uses to talk to a running platform."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from urllib.parse import quote

import httpx2
from tenacity import RetryCallState, Retrying, retry_if_exception_type, stop_after_delay, wait_fixed

from blocks.host.secret_files import ADMIN_KEY, read_secret
from blocks.settings import Settings
from domain.chat.conversation import ChatReply, ChatRequest
from domain.errors import InvalidInput, PaddockError, Unauthenticated, Unavailable, from_http_status
from domain.submission.alias import Alias, check_name
from domain.submission.record import Info, Record
from domain.submission.submission import LogLine
from paddock.local.launcher import URL_FILE

PAGE_SIZE = 100


class Client:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        url_file = settings.home / URL_FILE
        local_url = url_file.read_text() if url_file.exists() else None
        self._url = settings.url or local_url
        if self._url is None:
            raise PaddockError(
                f"No platform is running in {settings.home}.",
                "Start one with `paddock up`, or set PADDOCK_URL and PADDOCK_KEY.",
            )
        # This home's admin key is never sent to another platform.
        is_local = local_url == self._url.rstrip("/")
        key = settings.key or (read_secret(settings.home, ADMIN_KEY) if is_local else None)
        if key is None:
            raise Unauthenticated(f"There is no key for {self._url}.", "Set PADDOCK_KEY.")
        secret = key.get_secret_value().strip()
        if not (secret.isascii() and secret.isprintable()):
            raise InvalidInput("PADDOCK_KEY contains invalid characters.", "Copy the key again.")
        self._http = httpx2.Client(
            base_url=self._url,
            headers={"Authorization": f"Bearer {secret}"},
            timeout=httpx2.Timeout(settings.request_timeout + 30, connect=10),
            trust_env=not is_local,
        )

    def call(self, method: str, path: str, body: object = None, **query: int | str) -> Any:
        """Send a request and return its JSON. A `bytes` body is sent raw, any other as JSON."""
        with self._connection_errors():
            if isinstance(body, bytes):
                response = self._http.request(method, path, content=body, params=query)
            else:
                response = self._http.request(method, path, json=body, params=query)
            return _raise_for_status(response).json()

    def poll(self, path: str, **query: int | str) -> Any:
        """GET `path`, retrying while the platform is busy or temporarily unavailable."""
        retrying = Retrying(
            retry=retry_if_exception_type(Unavailable),
            stop=stop_after_delay(self._settings.request_timeout),
            wait=wait_fixed(2),
            reraise=True,
        )
        return retrying(self.call, "GET", path, **query)

    def download(self, path: str, **query: str) -> Iterator[bytes]:
        with self._connection_errors(), self._http.stream("GET", path, params=query) as response:
            yield from _raise_for_status(response).iter_bytes()

    def sign_in_link(self) -> str:
        path: str = self.call("POST", "/sign-in-links")["path"]
        return f"{str(self._url).rstrip('/')}{path}"

    def submit(self, spec: dict[str, Any]) -> Record:
        return Record(**self.call("POST", "/models/submit", spec))

    def act(self, submission_id: str, action: str, body: object = None) -> Record:
        return Record(**self.call("POST", submission_path(submission_id, action), body))

    def info(self, submission_id: str) -> Info:
        return Info(**self.call("GET", submission_path(submission_id)))

    def records(self) -> list[Record]:
        records: list[Record] = []
        while page := self.call("GET", "/submissions", limit=PAGE_SIZE, offset=len(records)):
            records.extend(Record(**row) for row in page)
        return records

    def alias(self, name: str, submission_id: str) -> Alias:
        """Make `name` stand for a submission wherever an id does, or move it there."""
        check_name(name)
        return Alias(**self.call("PUT", f"/aliases/{name}", {"submission_id": submission_id}))

    def aliases(self) -> list[Alias]:
        """The aliases of your submissions."""
        return [Alias(**row) for row in self.call("GET", "/aliases")]

    def remove_alias(self, name: str) -> Alias:
        check_name(name)
        return Alias(**self.call("DELETE", f"/aliases/{name}"))

    def follow_log(self, submission_id: str) -> Iterator[LogLine]:
        path = submission_path(submission_id, "logs")
        with self._connection_errors(), self._http.sse(path, max_event_size=None) as events:
            _raise_for_status(events.response)
            for event in events:
                yield LogLine.model_validate_json(event.data)

    def chat(
        self, submission_id: str, request: ChatRequest, waiting: Callable[[str], object] = str
    ) -> ChatReply:
        """Get a reply, retrying while the replica is waking or busy. `waiting` gets the reason."""

        def report(state: RetryCallState) -> None:
            assert state.outcome is not None
            waiting(str(state.outcome.exception()).removesuffix(" Try again in a moment."))

        retrying = Retrying(
            retry=retry_if_exception_type(Unavailable),
            stop=stop_after_delay(self._settings.replica_start_timeout),
            wait=wait_fixed(1),
            before_sleep=report,
            reraise=True,
        )
        path = submission_path(submission_id, "chat")
        return ChatReply(**retrying(self.call, "POST", path, request.model_dump(mode="json")))

    @contextmanager
    def _connection_errors(self) -> Iterator[None]:
        try:
            yield
        except httpx2.TransportError as error:
            raise PaddockError(
                f"Cannot reach the platform at {self._url} ({error}).",
                "Start it with `paddock up`, or check PADDOCK_URL.",
            ) from None


def submission_path(submission_id: str, action: str = "") -> str:
    if not submission_id.strip("."):
        raise InvalidInput(f"{submission_id!r} is not a submission id.")
    return f"/models/{quote(submission_id, safe='')}/{action}".rstrip("/")


def _raise_for_status(response: httpx2.Response) -> httpx2.Response:
    if response.is_success:
        return response
    response.read()
    try:
        message = response.json()["error"]["message"]
    except (ValueError, KeyError, TypeError):
        message = f"{response.url} returned {response.status_code}. Is that a Paddock platform?"
    raise from_http_status(response.status_code, message, otherwise=PaddockError)
