"""Decides which waiting request starts next, so that the running ones fit in memory."""

import math
from typing import Generic, TypeVar

from domain.deployment.kv_cache import HEADROOM, cache_for

MAX_RUNNING = 16  # requests in one batch

RequestT = TypeVar("RequestT")


class Scheduler(Generic[RequestT]):
    """First come, first served, within a budget of KV cache tokens.

    A request that is too long for the budget raises it to the cache that was planned for its
    spec. Short requests may overtake a waiting one, but take only the headroom of that plan, so
    they cannot keep it waiting.

    Nothing raises the budget above `limit`, which is what a GPU has room for. A request that is
    longer than that runs alone.
    """

    def __init__(self, budget: int, limit: float = math.inf) -> None:
        self._limit = limit
        self._budget = budget
        self.waiting: dict[RequestT, int] = {}  # with their tokens, oldest first
        self._running: dict[RequestT, int] = {}
        self._overtaking: dict[RequestT, int] = {}  # those of the running that started early

    def add(self, request: RequestT, tokens: int) -> None:
        self.waiting[request] = tokens

    def remove(self, request: RequestT) -> None:
        for requests in (self.waiting, self._running, self._overtaking):
            requests.pop(request, None)

    def start_next(self) -> RequestT | None:
        if len(self._running) == MAX_RUNNING:
            return None
        oldest = next(iter(self.waiting.values()), 0)
        headroom = min(HEADROOM, self._limit - oldest) - sum(self._overtaking.values())
        for place, (request, tokens) in enumerate(self.waiting.items()):
            if (place == 0 or tokens <= headroom) and self._fits(tokens):
                self._running[request] = self.waiting.pop(request)
                if place:
                    self._overtaking[request] = tokens
                return request
        return None

    def _fits(self, tokens: int) -> bool:
        sizes = [*self._running.values(), tokens]
        budget = min(self._limit, max(self._budget, cache_for(max(sizes))))
        return not self._running or sum(sizes) <= budget
