"""The route for Prometheus, and the measuring of requests."""

import time
from dataclasses import dataclass
from http import HTTPMethod

from fastapi import APIRouter, Request, Response
from fastapi.responses import PlainTextResponse
from prometheus_client import (
    CollectorRegistry,
    Counter,
    Histogram,
    ProcessCollector,
    generate_latest,
)
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from domain.errors import PaddockError, Unauthenticated
from domain.keys import digest
from domain.submission.submission import Developer
from paddock.api.auth import Key, identify
from paddock.api.gauges import Gauges
from paddock.api.routes.health import LedgerCheck
from services.context import Context

router = APIRouter(tags=["platform"])

_LABELS = ("method", "route", "status")
_BUCKETS = (0.005, 0.025, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 120)


class Metrics:
    def __init__(self, context: Context, ledger_check: LedgerCheck) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        registry.register(Gauges(context, ledger_check))
        self._requests = Counter("paddock_http_requests", "Requests.", _LABELS, registry=registry)
        self._seconds = Histogram(
            "paddock_http_request_duration_seconds",
            "Until the answer begins.",
            _LABELS,
            registry=registry,
            buckets=_BUCKETS,
        )
        self._scrapers: set[str] = set()

    def observe(self, scope: Scope, status: int, seconds: float) -> None:
        """No label holds what a caller wrote, or callers could make series without end."""
        method = scope["method"] if scope["method"] in HTTPMethod.__members__ else "other"
        labels = (method, getattr(scope.get("route"), "path", "other"), status)
        self._requests.labels(*labels).inc()
        self._seconds.labels(*labels).observe(seconds)

    def admit(self, key: str, caller: Developer | PaddockError) -> None:
        """Keys are in the ledger. While it is down, those that last scraped well still may."""
        if isinstance(caller, Developer):
            self._scrapers.add(digest(key))
            return
        if isinstance(caller, Unauthenticated):
            self._scrapers.discard(digest(key))
        if digest(key) not in self._scrapers:
            raise caller


@dataclass(frozen=True)
class Meter:
    app: ASGIApp
    metrics: Metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self.app(scope, receive, send)
        started, answered = time.perf_counter(), False

        async def measuring(message: Message) -> None:
            nonlocal answered
            if message["type"] == "http.response.start":
                answered = True
                self.metrics.observe(scope, message["status"], time.perf_counter() - started)
            await send(message)

        try:
            return await self.app(scope, receive, measuring)
        except Exception:
            if not answered:  # It is answered further out.
                self.metrics.observe(scope, 500, time.perf_counter() - started)
            raise


@router.get("/metrics", response_class=PlainTextResponse)
def scrape(request: Request, key: Key) -> Response:
    """For Prometheus, with any key."""
    metrics: Metrics = request.app.state.metrics
    metrics.admit(key, identify(request, key))
    return Response(generate_latest(metrics.registry), media_type="text/plain; version=0.0.4")
