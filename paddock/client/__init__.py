"""The Python client of a running platform, which the CLI uses too. See docs/client.md."""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self

import httpx2

from blocks.settings import Settings
from domain.chat.conversation import ChatReply, ChatRequest, Conversation
from domain.errors import (
    Conflict,
    Forbidden,
    InvalidInput,
    NotFound,
    PaddockError,
    Unauthenticated,
    Unavailable,
)
from domain.evaluation.comparison import Comparison
from domain.evaluation.judging import Judging
from domain.packaging.package import Package, ServedModel
from domain.submission.alias import Alias, check_name
from domain.submission.lifecycle import Status
from domain.submission.record import Info, Record
from domain.submission.submission import LogLine, Outcome
from paddock.client.judging import Conversations, judging_body, warn
from paddock.client.packaging import OnProgress, write_package
from paddock.client.transport import (
    connection_errors,
    find_platform,
    raise_for_status,
    submission_path,
    while_unavailable,
)

__all__ = [
    "Alias",
    "ChatReply",
    "ChatRequest",
    "Client",
    "Comparison",
    "Conflict",
    "Conversation",
    "Forbidden",
    "InvalidInput",
    "NotFound",
    "Package",
    "PaddockError",
    "Record",
    "Unauthenticated",
    "Unavailable",
    "path_of",
    "submission_path",
]

PAGE_SIZE = 100
POLL_SECONDS = 0.7

path_of = submission_path  # its released name


class Client:
    """Wherever a method takes a submission's id, an alias works too. Errors are `PaddockError`s.

    Without `url` and `key`, it finds the platform as the CLI does: through PADDOCK_URL and
    PADDOCK_KEY, or else in the home folder.
    """

    def __init__(
        self, settings: Settings | None = None, *, url: str | None = None, key: str | None = None
    ) -> None:
        self._settings = settings or Settings.load()
        self.url, self.key, is_local = find_platform(self._settings, url, key)
        self._http = httpx2.Client(
            base_url=self.url,
            headers={"Authorization": f"Bearer {self.key}"},
            timeout=httpx2.Timeout(self._settings.request_timeout + 30, connect=10),
            trust_env=not is_local,
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._http.close()

    def submit(self, spec: Mapping[str, Any] | str | Path, **fields: Any) -> Record:
        """Submit a spec, a repo or a folder, with further `fields` of a spec. It does not wait."""
        given = {"model_repo": spec} if isinstance(spec, str | Path) else dict(spec)
        body = given | fields
        for name, value in body.items():
            if isinstance(value, Path):  # The platform has another working directory.
                body[name] = str(value.expanduser().resolve())
        return Record(**self.call("POST", "/models/submit", body))

    def wait(
        self, submission: Record | str, *, evaluated: bool = False, timeout: float | None = None
    ) -> Record:
        """Wait until it is deployed, or also `evaluated`. Raises the cause if it never will be."""
        name = submission if isinstance(submission, str) else submission.submission_id
        began = time.monotonic()
        while True:
            record = Record(**self.poll(submission_path(name)))
            name = record.submission_id  # An alias may move meanwhile.
            if record.status not in (Status.PENDING, Status.DEPLOYED):
                raise PaddockError(f"{name}: {record.failure or f'it is {record.status}.'}")
            if record.status is Status.DEPLOYED and (record.settled or not evaluated):
                return record
            if timeout is not None and time.monotonic() - began >= timeout:
                raise PaddockError(f"{name} is not ready after {timeout:g} s.", "The work goes on.")
            time.sleep(POLL_SECONDS)

    def chat(
        self,
        submission_id: str,
        request: str | Sequence[Mapping[str, Any]] | Conversation,
        waiting: Callable[[str], object] = str,
        **fields: Any,
    ) -> ChatReply:
        """Get the reply to a message, to OpenAI-style messages or to a conversation.

        `fields` are those of a `ChatRequest`, such as `memory`, `bot_name` and `seed`. While the
        replica is waking or busy, the request is retried, and `waiting` gets the reason.
        """
        if isinstance(request, str):
            request = [{"role": "user", "content": request}]
        if isinstance(request, Conversation):
            body = request.model_dump(mode="json")
        else:
            body = {"messages": request}
        retrying = while_unavailable(self._settings.replica_start_timeout, waiting)
        path = submission_path(submission_id, "chat")
        return ChatReply(**retrying(self.call, "POST", path, body | fields))

    def compare(
        self,
        a: str,
        b: str,
        conversations: Conversations = None,
        *,
        on_progress: OnProgress = str,
        **options: Any,
    ) -> Comparison:
        """Decide which of two contestants is better. `options` are such as `limit` and `turns`."""
        started = self.call("POST", "/comparisons", judging_body([a, b], conversations, options))
        warn(started["warnings"])
        judging = self.wait_for_judging(Judging(**started), on_progress)
        return Comparison(**self.poll(f"/comparisons/{judging.id}"))

    def wait_for_judging(self, judging: Judging, on_progress: OnProgress = str) -> Judging:
        """Wait until a comparison or a judge run has ended. Raises the cause if it fails."""
        while judging.outcome.open:
            on_progress(judging.detail or "waiting for the judge run to start")
            time.sleep(POLL_SECONDS)
            judging = Judging(**self.poll(f"/judgings/{judging.id}"))
        if judging.outcome is not Outcome.COMPLETED:
            raise PaddockError(str(judging.failure or f"The judging was {judging.outcome}."))
        return judging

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

    def package(
        self, submission_id: str, folder: str | Path, on_progress: OnProgress = str
    ) -> Package:
        """Write a new folder with which transformers reproduces the submission."""
        served = ServedModel(**self.poll(submission_path(submission_id, "files")))
        files = submission_path(served.record.submission_id, "files")  # An alias may move.
        return write_package(
            served, lambda name: self._stream(f"{files}/{name}"), Path(folder), on_progress
        )

    def info(self, submission_id: str) -> Info:
        """A submission's record, with its log."""
        return Info(**self.call("GET", submission_path(submission_id)))

    def records(self) -> list[Record]:
        """Your submissions, newest first."""
        records: list[Record] = []
        while page := self.call("GET", "/submissions", limit=PAGE_SIZE, offset=len(records)):
            records.extend(Record(**row) for row in page)
        return records

    def act(self, submission_id: str, action: str, body: object = None) -> Record:
        """Start an action, such as `deactivate`, `evaluate` or `teardown`."""
        return Record(**self.call("POST", submission_path(submission_id, action), body))

    def follow_log(self, submission_id: str) -> Iterator[LogLine]:
        """The log's lines as they are written, until the submission's runs have ended."""
        path = submission_path(submission_id, "logs")
        with connection_errors(self.url), self._http.sse(path, max_event_size=None) as events:
            raise_for_status(events.response)
            for event in events:
                yield LogLine.model_validate_json(event.data)

    def sign_in_link(self) -> str:
        path: str = self.call("POST", "/sign-in-links")["path"]
        return f"{self.url}{path}"

    def call(self, method: str, path: str, body: object = None, **query: int | str) -> Any:
        """Send a request and return its JSON. A `bytes` body is sent raw, any other as JSON."""
        with connection_errors(self.url):
            if isinstance(body, bytes):
                response = self._http.request(method, path, content=body, params=query)
            else:
                response = self._http.request(method, path, json=body, params=query)
            return raise_for_status(response).json()

    def poll(self, path: str, **query: int | str) -> Any:
        """GET `path`, retrying while the platform is busy or temporarily unavailable."""
        return while_unavailable(self._settings.request_timeout)(self.call, "GET", path, **query)

    def download(self, path: str, **query: str) -> Iterator[bytes]:
        with self._stream(path, **query) as response:
            yield from response.iter_bytes()

    @contextmanager
    def _stream(self, path: str, **query: str) -> Iterator[httpx2.Response]:
        with connection_errors(self.url), self._http.stream("GET", path, params=query) as response:
            yield raise_for_status(response)
