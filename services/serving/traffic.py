"""Admits the API's requests to replicas. Waiting requests do not occupy threads."""

import time
from collections import Counter
from collections.abc import AsyncIterator, Collection, Iterator
from contextlib import ExitStack, asynccontextmanager, contextmanager

from anyio.to_thread import run_sync

from blocks.replica_client import ReplicaClient
from domain.chat.conversation import ReplicaRequest, Reply
from domain.chat.streaming import OnText
from domain.deployment.resources import ReplicaPlan
from domain.errors import Overloaded, Unavailable, Unresponsive
from services.context import Context
from services.serving.replicas import check_capacity, slot_request
from services.serving.wake import wake

SUSPECT_SECONDS = 60
QUICK_PROBE_SECONDS = 1

# In this process, by replica:
_requests = Counter[str]()  # requests in flight or waiting
_unresponsive: dict[str, float] = {}  # when it last failed to answer


class WatchedReplica:
    """A circuit breaker: after a replica has failed to answer, requests probe it first."""

    def __init__(self, name: str, client: ReplicaClient) -> None:
        self._name, self._client = name, client

    async def predict(self, request: ReplicaRequest) -> Reply:
        async with self._watched():
            return await self._client.predict(request)

    async def stream(self, request: ReplicaRequest, on_text: OnText) -> Reply:
        async with self._watched():
            return await self._client.stream(request, on_text)

    @asynccontextmanager
    async def _watched(self) -> AsyncIterator[None]:
        try:
            if self._name in suspects():
                await self._client.probe(QUICK_PROBE_SECONDS)
                _unresponsive.pop(self._name, None)
            yield
        except Unresponsive:
            _unresponsive[self._name] = time.monotonic()
            raise


def suspects() -> set[str]:
    """The replicas that recently failed to answer."""
    recently = time.monotonic() - SUSPECT_SECONDS
    return {name for name, when in list(_unresponsive.items()) if when > recently}


@contextmanager
def admitted(context: Context, plans: Collection[ReplicaPlan]) -> Iterator[None]:
    """Count a request towards the limit of each of its replicas, awake or not."""
    names = [plan.key for plan in plans]
    limit = context.settings.max_requests_per_replica
    if any(_requests[name] >= limit for name in names):
        raise Overloaded(
            f"{limit} requests are already waiting for the replica.", "Try again in a moment."
        )
    _requests.update(names)
    try:
        yield
    finally:
        _requests.subtract(names)


@asynccontextmanager
async def connected(
    context: Context, plans: Collection[ReplicaPlan]
) -> AsyncIterator[dict[str, WatchedReplica]]:
    """Yield the replicas and keep them awake. If any sleeps, start waking it and raise."""
    check_capacity(context, plans)
    with ExitStack() as leases:
        clients = {each.key: await _connect(context, each, leases) for each in plans}
        running = {name: WatchedReplica(name, client) for name, client in clients.items() if client}
        if len(running) == len(clients):
            yield running
            return
    reason = await run_sync(wake, context, plans)
    raise Unavailable(f"The replica is waking: waiting for {reason}.", "Try again in a moment.")


async def _connect(
    context: Context, replica: ReplicaPlan, leases: ExitStack
) -> ReplicaClient | None:
    request = slot_request(context.replica_spec(replica))
    while lease := await run_sync(context.ledger.shared_leases.current, request):
        if lease.join():
            leases.callback(lease.leave)
            return await run_sync(context.replica, request.name)
    return None
