"""The API's requests to endpoints. Someone waits for each, so retries are short."""

import asyncio

from anyio.to_thread import run_sync

from blocks.chat_endpoint import RetryPolicy
from domain.chat.conversation import ReplicaRequest, Reply
from domain.chat.streaming import OnText
from domain.errors import Overloaded
from domain.submission.submission import Submission
from services.context import Context
from services.serving.endpoints import Endpoint

RETRIES = RetryPolicy(delays=(0.5,), max_wait=5, timeouts=0)


class LiveEndpoint:
    """Keeps to the endpoint's `concurrency`, with a bounded queue."""

    def __init__(self, context: Context, submission: Submission) -> None:
        self._endpoint = Endpoint(context, submission, RETRIES)
        self._slots = asyncio.Semaphore(submission.endpoint.concurrency)
        self._limit = context.settings.max_requests_per_replica
        self._requests = 0

    async def reply(self, request: ReplicaRequest, on_text: OnText | None) -> Reply:
        if self._requests >= self._limit:
            raise Overloaded(
                f"{self._limit} requests are already waiting for the endpoint.",
                "Try again in a moment.",
            )
        self._requests += 1
        try:
            async with self._slots:
                return await self._endpoint.reply(request, on_text)
        finally:
            self._requests -= 1


_endpoints: dict[tuple[str, object], LiveEndpoint] = {}  # in this process


async def live_endpoint(context: Context, submission: Submission) -> LiveEndpoint:
    key = (submission.id, submission.timestamp)
    if key not in _endpoints:
        _endpoints.setdefault(key, await run_sync(LiveEndpoint, context, submission))
    return _endpoints[key]
