"""The application: its routes, and the one shape of its errors."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from importlib.metadata import version

from anyio import to_thread
from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException

from domain.errors import PaddockError, Unauthenticated, Unavailable, explain
from domain.values import Value, invalid
from flows.world import World
from paddock.api import battles, judgings, keys, leaderboard, preferences, slots, submissions

THREADS = 256  # A chat holds one until its reply is ready.


class Error(Value):
    error: str


class Health(Value):
    status: str
    version: str


def create_app(world: World) -> FastAPI:
    app = FastAPI(
        title="Paddock",
        version=version("paddock"),
        lifespan=_lifespan,
        redoc_url=None,
        responses={"4XX": {"model": Error}, "5XX": {"model": Error}},
    )
    app.state.world = world
    for routes in (submissions, battles, leaderboard, preferences, judgings, slots, keys):
        app.include_router(routes.router)
    for kind in (PaddockError, RequestValidationError, HTTPException, Exception):
        app.add_exception_handler(kind, _refuse)

    @app.get("/health")
    async def health() -> Health:
        return Health(status="ok", version=app.version)

    return app


@asynccontextmanager
async def _lifespan(app: FastAPI) -> AsyncIterator[None]:
    to_thread.current_default_thread_limiter().total_tokens = THREADS
    yield


async def _refuse(request: Request, raised: Exception) -> JSONResponse:
    if isinstance(raised, HTTPException):
        return JSONResponse({"error": raised.detail}, raised.status_code, raised.headers)
    error = invalid(raised.errors()) if isinstance(raised, RequestValidationError) else raised
    error = explain(error)
    headers = {}
    if isinstance(error, Unavailable):
        headers["Retry-After"] = "2"
    if isinstance(error, Unauthenticated):
        headers["WWW-Authenticate"] = "Bearer"
    return JSONResponse({"error": str(error)}, error.http_status, headers)
