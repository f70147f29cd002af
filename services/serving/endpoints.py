"""Replies from a submission that is an endpoint."""

import asyncio
import json
import re
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

from blocks.chat_endpoint import RetryingClient, RetryPolicy, Waiting
from blocks.openai_client import OnProgress, OpenAIClient
from domain.chat.conversation import ReplicaRequest, Reply
from domain.chat.endpoint_messages import message_lists
from domain.chat.streaming import OnText
from domain.errors import (
    EndpointDown,
    EndpointFailure,
    EndpointFault,
    EndpointRateLimited,
    EndpointRejected,
    EndpointTimeout,
    InvalidInput,
)
from domain.formats.chat_completion import Completion
from domain.submission.endpoint import sampling_fields
from domain.submission.endpoint_reply import ReplyReader
from domain.submission.submission import Submission
from services.context import Context
from services.runs.run import ActiveRun

MAX_FAULTS_IN_A_ROW = 5  # requests, each after its retries. The endpoint then counts as down.
_OPTIONAL_FIELDS = ("seed", "stream_options")
_ROLES_REFUSED = re.compile(r"\brole|alternate|system (message|prompt)|user (query|message)", re.I)


class Endpoint:
    """Answers the requests that a replica would get."""

    def __init__(self, context: Context, submission: Submission, policy: RetryPolicy) -> None:
        self._spec = submission.endpoint
        self._policy = policy
        address = context.ledger.submissions.address(submission)
        client = OpenAIClient(address, self._spec.timeout, "The endpoint")
        self._client = RetryingClient(client, _OPTIONAL_FIELDS)
        self._log = partial(context.ledger.logs.write, [submission.id], "WARNING")
        self._logged_fields: set[str] = set()

    async def reply(
        self,
        request: ReplicaRequest,
        on_text: OnText | None = None,
        waiting: Waiting = lambda _: None,
    ) -> Reply:
        if request.continues:
            raise InvalidInput(
                "An endpoint only replies to chats: it cannot continue a prompt or a message."
            )
        reader = ReplyReader(request)
        body = self._body(request, reader.server_stops)
        on_progress = None
        if on_text and reader.can_stream:
            body |= {"stream": True, "stream_options": {"include_usage": True}}
            on_progress = _in_pieces(reader.certain_text, on_text)
        try:
            messages, completion = await self._complete(request, body, waiting, on_progress)
            await self._log_dropped_fields()
            return reader.reply(completion, json.dumps(messages, ensure_ascii=False))
        except EndpointFailure as error:
            error.remedy = error.remedy or _remedy(error)
            raise

    async def _log_dropped_fields(self) -> None:
        for name in self._client.dropped - self._logged_fields:
            self._logged_fields.add(name)
            entry = f"The endpoint rejects the field {name}, so it is left out."
            await asyncio.to_thread(self._log, entry)

    def _body(self, request: ReplicaRequest, stops: list[str]) -> dict[str, Any]:
        body = {"model": self._spec.model, **self._spec.extra_body}
        body |= sampling_fields(request.params)
        if stops:
            body["stop"] = list(stops)
        if request.seed is not None:
            body["seed"] = request.seed % 2**31  # llama.cpp's seeds have 32 bits.
        return body

    async def _complete(
        self,
        request: ReplicaRequest,
        body: dict[str, Any],
        waiting: Waiting,
        on_progress: OnProgress | None,
    ) -> tuple[list[dict[str, object]], Completion]:
        """Return the messages that the server accepted, and its answer."""
        untried = message_lists(request.conversation)
        while True:
            messages = [message.as_json() for message in untried.pop(0)]
            try:
                return messages, await self._client.complete(
                    body | {"messages": messages}, self._policy, waiting, on_progress
                )
            except EndpointRejected as error:
                if not (untried and _ROLES_REFUSED.search(error.body)):
                    raise


class FlowEndpoint:
    """For the threads of a flow, which can wait. Once it is down, requests fail at once."""

    def __init__(self, run: ActiveRun, policy: RetryPolicy | None = None) -> None:
        self._run = run
        self._endpoint = Endpoint(run.context, run.submission, policy or _policy_of(run))
        self._slots = threading.Semaphore(run.submission.endpoint.concurrency)
        self._faults = 0
        self._down: EndpointDown | None = None
        self._has_waited = False

    async def predict(self, request: ReplicaRequest) -> Reply:
        with self._slots:  # Each request has its own thread and event loop, so it may block.
            self._report("waiting for the endpoint")
            try:
                reply = await self._endpoint.reply(request, waiting=self._waiting)
            except EndpointDown as error:
                self._down = error
                raise
            except EndpointFault as error:
                self._faults += 1
                if self._faults >= MAX_FAULTS_IN_A_ROW:
                    cause = f"{MAX_FAULTS_IN_A_ROW} requests in a row have failed. {error.cause}"
                    self._down = EndpointDown(cause, error.remedy)
                    raise self._down from None
                raise
        self._faults = 0
        return reply

    async def stream(self, request: ReplicaRequest, on_text: OnText) -> Reply:
        return await self.predict(request)

    def _waiting(self, detail: str) -> None:
        if not self._has_waited:
            self._has_waited = True
            self._run.log(f"A request to the endpoint has to wait: {detail}", "WARNING")
        self._report(detail)

    def _report(self, detail: str) -> None:
        if self._down:
            raise EndpointDown(self._down.cause, self._down.remedy)
        self._run.report(detail)


def endpoint_lock(run: ActiveRun) -> AbstractContextManager[None]:
    """`score` and `profile` take turns, or one would be load in the other's measurement."""
    return run.lock(f"requests to {run.submission.id}", "another run's requests to the endpoint")


def _policy_of(run: ActiveRun) -> RetryPolicy:
    delays = run.settings.retry_delays
    if run.flow == "deploy":  # Someone is waiting to learn whether the URL is right.
        return RetryPolicy(delays[:1], timeouts=0)
    return RetryPolicy(delays)


def _in_pieces(certain_text: Callable[[str], str], on_text: OnText) -> OnProgress:
    sent = 0

    def on_progress(text: str) -> None:
        nonlocal sent
        if piece := certain_text(text)[sent:]:
            sent += len(piece)
            on_text(piece)

    return on_progress


def _remedy(error: EndpointFailure) -> str:
    if isinstance(error, EndpointRateLimited):
        return "Try again later, or resubmit it with a lower concurrency."
    if isinstance(error, EndpointTimeout):
        return "Check the server's load, or resubmit it with a higher timeout."
    if isinstance(error, EndpointRejected):
        return "Check the conversation's length, and the spec's generation_params and extra_body."
    if type(error) is EndpointDown:
        return "Check the URL (most end in /v1), the model's name and the api_key."
    return "Check that the server is up."
