"""Admits the API's requests to replicas. A request that waits holds no thread."""

import time
from collections import Counter
from collections.abc import AsyncIterator, Collection, Iterator
from contextlib import ExitStack, asynccontextmanager, contextmanager

from anyio.to_thread import run_sync

from blocks.replica_client import ReplicaClient
from domain.chat.conversation import ReplicaRequest, Reply
from domain.deployment.resources import ReplicaPlan
from domain.errors import Overloaded, Unavailable, Unresponsive
from services.context import Context
from services.serving import replicas

SUSPECT_SECONDS = 60
QUICK_PROBE_SECONDS = 1

# In this process, by replica:
_requests = Counter[str]()  # those that wait for it
_unresponsive: dict[str, float] = {}  # when it last failed to answer


class WatchedReplica:
    """IdempotencyKey a replica has failed to answer, requests learn of it in a second."""

    def __init__(self, name: str, client: ReplicaClient) -> None:
        self._name, self._client = name, client

    async def predict(self, request: ReplicaRequest) -> Reply:
        try:
            if self._name in suspects():
                await self._client.probe(QUICK_PROBE_SECONDS)
                _unresponsive.pop(self._name, None)
            return await self._client.predict(request)
        except Unresponsive:
            _unresponsive[self._name] = time.monotonic()
            raise


def suspects() -> set[str]:
    """The replicas that have lately failed to answer."""
    recently = time.monotonic() - SUSPECT_SECONDS
    return {name for name, when in list(_unresponsive.items()) if when > recently}


@contextmanager
def admitted(context: Context, servings: Collection[ReplicaPlan]) -> Iterator[None]:
    """Counts a request against each of its replicas, whether they are awake or not."""
    names, limit = [each.key for each in servings], context.settings.max_requests_per_replica
    if any(_requests[name] >= limit for name in names):
        raise Overloaded(
            f"{limit} requests wait for the replica already.", "Try again in a moment."
        )
    _requests.update(names)
    try:
        yield
    finally:
        _requests.subtract(names)


@asynccontextmanager
async def connected(
    context: Context, servings: Collection[ReplicaPlan]
) -> AsyncIterator[dict[str, WatchedReplica]]:
    """The replicas, kept from sleep during the block. Never waits: it wakes them and raises."""
    replicas.check_room(context, servings)
    with ExitStack() as uses:
        clients = {each.key: await _connect(context, each, uses) for each in servings}
        running = {name: WatchedReplica(name, client) for name, client in clients.items() if client}
        if len(running) == len(clients):
            yield running
            return
    awaited = await run_sync(replicas.wake, context, servings)
    raise Unavailable(f"The replica is waking: waiting for {awaited}.", "Try again in a moment.")


async def _connect(context: Context, replica: ReplicaPlan, uses: ExitStack) -> ReplicaClient | None:
    want = replicas.slot_request(context.replica_spec(replica))
    while use := await run_sync(context.ledger.shared_leases.current, want):
        if use.join():
            uses.callback(use.leave)
            return await run_sync(context.replica, want.name)
    return None
