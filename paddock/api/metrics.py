"""The Prometheus registry, and the middleware that counts and times requests."""

import time
from dataclasses import dataclass
from http import HTTPMethod

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from domain.errors import PaddockError, Unauthenticated
from domain.keys import digest
from domain.submission.submission import Developer
from paddock.api.gauges import Gauges
from paddock.api.ledger_check import LedgerCheck
from services.context import Context

_LABELS = ("method", "route", "status")
_BUCKETS = (0.005, 0.025, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 120)


class Metrics:
    def __init__(self, context: Context, ledger_check: LedgerCheck) -> None:
        self.registry = CollectorRegistry()
        ProcessCollector(registry=self.registry)
        self.registry.register(Gauges(context, ledger_check))
        self._requests = Counter(
            "paddock_http_requests", "HTTP requests.", _LABELS, registry=self.registry
        )
        self._durations = Histogram(
            "paddock_http_request_duration_seconds",
            "Time until the response starts.",
            _LABELS,
            registry=self.registry,
            buckets=_BUCKETS,
        )
        self._scraper_key_hashes: set[str] = set()

    def observe(self, scope: Scope, status: int, seconds: float) -> None:
        """Labels never contain client input, which would make their cardinality unbounded."""
        method = scope["method"] if scope["method"] in HTTPMethod.__members__ else "other"
        route = getattr(scope.get("route"), "path", "other")
        self._requests.labels(method, route, status).inc()
        self._durations.labels(method, route, status).observe(seconds)

    def authorize_scrape(self, key: str, caller: Developer | PaddockError) -> None:
        """Keys are stored in the ledger. While it is down, accept those last seen to be valid."""
        key_hash = digest(key)
        if isinstance(caller, Developer):
            self._scraper_key_hashes.add(key_hash)
            return
        if isinstance(caller, Unauthenticated):
            self._scraper_key_hashes.discard(key_hash)
        if key_hash not in self._scraper_key_hashes:
            raise caller


@dataclass(frozen=True)
class MetricsMiddleware:
    app: ASGIApp
    metrics: Metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self.app(scope, receive, send)
        start = time.perf_counter()
        response_started = False

        async def observe_and_send(message: Message) -> None:
            nonlocal response_started
            if message["type"] == "http.response.start":
                response_started = True
                self.metrics.observe(scope, message["status"], time.perf_counter() - start)
            await send(message)

        try:
            return await self.app(scope, receive, observe_and_send)
        except Exception:
            if not response_started:  # An outer middleware sends the 500.
                self.metrics.observe(scope, 500, time.perf_counter() - start)
            raise
