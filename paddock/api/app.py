"""Builds the FastAPI app from its routers, middleware and error handler."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from importlib.metadata import version

from anyio import to_thread
from fastapi import FastAPI, Request, Response
from starlette.types import ASGIApp

from paddock.api import errors
from paddock.api.cors import with_cors
from paddock.api.ledger_check import LedgerCheck
from paddock.api.metrics import Metrics, MetricsMiddleware
from paddock.api.rate_limits import RateLimiter
from paddock.api.request_limits import RequestLimitsMiddleware
from paddock.api.routes import (
    aliases,
    battles,
    completions,
    feedback,
    health,
    judgings,
    keep_rates,
    keys,
    leaderboard,
    metrics,
    packages,
    preferences,
    rankers,
    reviews,
    slots,
    submissions,
    voters,
)
from paddock.console.error_pages import error_page, wants_error_page
from paddock.console.routes import CONSOLE_ROUTES, add_console
from services.arena.battles import Battles
from services.arena.chat.contestants import Contestants
from services.context import Context

# To add a route, put it in the module for its topic in paddock/api/routes/. For a new topic,
# create a module with a `router` and list it here. Console pages are listed in console/routes.py.
ROUTERS = (
    submissions.router,
    aliases.router,
    packages.router,
    completions.router,
    feedback.router,
    battles.router,
    leaderboard.router,
    keep_rates.router,
    voters.router,
    metrics.router,
    preferences.router,
    judgings.router,
    reviews.router,
    rankers.router,
    slots.router,
    keys.router,
    health.router,
)

THREAD_POOL_SIZE = 256
# A blocked write fails with 503 after this long, before waiting requests exhaust the thread pool.
LEDGER_WRITE_TIMEOUT_SECONDS = 8


class _App(FastAPI):
    def build_middleware_stack(self) -> ASGIApp:
        """`add_middleware` would put CORS inside the layer that sends a 500."""
        return with_cors(super().build_middleware_stack(), self.state.context.settings.cors_origins)


def create_app(context: Context) -> FastAPI:
    app = _App(
        title="Paddock",
        version=version("paddock"),
        lifespan=_lifespan,
        docs_url=None,
        redoc_url=None,
        responses=errors.OPENAPI_RESPONSES,
    )
    app.state.context = context
    app.state.rate_limiter = RateLimiter(context.settings)
    app.state.battles = Battles(context)
    app.state.contestants = Contestants(context, app.state.battles.absences)
    app.state.ledger_check = LedgerCheck(context.ledger)
    app.state.metrics = Metrics(context, app.state.ledger_check)

    for router in ROUTERS:
        app.include_router(router)
    add_console(app)

    api_routes = [route for router in ROUTERS for route in router.routes]
    all_routes = api_routes + CONSOLE_ROUTES
    app.add_middleware(RequestLimitsMiddleware, context.settings, all_routes, _handle_error)
    app.add_middleware(MetricsMiddleware, app.state.metrics)
    for exception_type in errors.HANDLED_EXCEPTIONS:
        app.add_exception_handler(exception_type, _handle_error)
    return app


@asynccontextmanager
async def _lifespan(app: FastAPI) -> AsyncIterator[None]:
    to_thread.current_default_thread_limiter().total_tokens = THREAD_POOL_SIZE
    app.state.context.ledger.set_write_timeout(LEDGER_WRITE_TIMEOUT_SECONDS)
    yield


def _handle_error(request: Request, exception: Exception) -> Response:
    """Respond with an HTML page for the console, and with JSON for the API."""
    failure = errors.describe(request, exception)
    if wants_error_page(request, exception):
        return error_page(request, exception, failure)
    return errors.json_response(failure)
