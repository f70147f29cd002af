"""The application: its routes, and the one shape of its errors."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from importlib.metadata import version

from anyio import to_thread
from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException

from domain.errors import PaddockError, Unauthenticated, Unavailable, explain
from domain.values import Value, invalid
from paddock.api.gate import Gate
from paddock.api.rates import Rates, TooOften
from paddock.api.routes import (
    battles,
    completions,
    feedback,
    health,
    judgings,
    keys,
    leaderboard,
    metrics,
    preferences,
    rankers,
    slots,
    submissions,
)
from paddock.console.pages import error_page
from paddock.console.routes import CONSOLE_ROUTES, add_console
from paddock.console.visitor import Visitor
from services.arena.battles import Battles
from services.context import Context

_ROUTES = (
    submissions,
    completions,
    feedback,
    battles,
    leaderboard,
    metrics,
    preferences,
    judgings,
    rankers,
    slots,
    keys,
)
THREADS = 256
LEDGER_WAIT_SECONDS = 8  # Then a write gets 503, before requests have taken every thread.


class Problem(Value):
    message: str  # the cause, and what to do


class Error(Value):
    """The shape that OpenAI's clients read."""

    error: Problem


# Spelled out, or a route that streams would say that its errors do too.
_REFUSAL = {"content": {"application/json": {"schema": {"$ref": "#/components/schemas/Error"}}}}


def create_app(context: Context) -> FastAPI:
    app = FastAPI(
        title="Paddock",
        version=version("paddock"),
        lifespan=_lifespan,
        docs_url=None,
        redoc_url=None,
        responses={"4XX": _REFUSAL, "5XX": _REFUSAL},
    )
    app.state.context = context
    app.state.rates = Rates(context.settings)
    app.state.battles = Battles(context)
    app.state.ledger_check = health.LedgerCheck(context.ledger)
    app.state.metrics = metrics.Metrics(context, app.state.ledger_check)
    for routes in _ROUTES:
        app.include_router(routes.router)
    app.include_router(health.router, responses={503: {"model": Error}})
    add_console(app)
    every = [route for routes in _ROUTES for route in routes.router.routes] + CONSOLE_ROUTES
    app.add_middleware(Gate, context.settings, every, _refuse)
    app.add_middleware(metrics.Meter, app.state.metrics)
    for kind in (PaddockError, RequestValidationError, HTTPException, Exception):
        app.add_exception_handler(kind, _refuse)
    return app


@asynccontextmanager
async def _lifespan(app: FastAPI) -> AsyncIterator[None]:
    to_thread.current_default_thread_limiter().total_tokens = THREADS
    app.state.context.ledger.set_write_timeout(LEDGER_WAIT_SECONDS)
    yield


def _refuse(request: Request, raised: Exception) -> Response:
    """As a page if the console was asked, and else as JSON."""
    headers: dict[str, str] = {}
    if isinstance(raised, HTTPException):
        error, status = PaddockError(raised.detail), raised.status_code
        headers |= raised.headers or {}
    else:
        error = explain(
            invalid(raised.errors()) if isinstance(raised, RequestValidationError) else raised
        )
        status = error.http_status
    if isinstance(error, Unavailable):
        headers["Retry-After"] = str(error.seconds if isinstance(error, TooOften) else 2)
    is_page = request.scope.get("route") in CONSOLE_ROUTES
    lost = isinstance(raised, HTTPException) and status in (404, 405)
    if lost and "text/html" in request.headers.get("Accept", ""):
        is_page, error = True, PaddockError("There is no page at this address.")
    if is_page:
        page = error_page(Visitor.refused(request, request.app.state.context), error, status)
        page.headers.update(headers)
        return page
    if isinstance(error, Unauthenticated):
        headers["WWW-Authenticate"] = "Bearer"
    return JSONResponse(Error(error=Problem(message=str(error))).model_dump(), status, headers)
