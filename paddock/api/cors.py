"""Lets web pages on the configured origins call `/v1`, and no other route."""

from collections.abc import Collection

from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send


def with_cors(app: ASGIApp, origins: Collection[str]) -> ASGIApp:
    if not origins:
        return app
    cors = CORSMiddleware(
        app,
        allow_origins=origins,
        allow_methods=["GET", "POST"],
        allow_headers=["*"],  # OpenAI's JavaScript client sends many of its own.
        allow_private_network=True,
        expose_headers=["Retry-After"],
    )

    async def dispatch(scope: Scope, receive: Receive, send: Send) -> None:
        handler = cors if scope.get("path", "").startswith("/v1/") else app
        await handler(scope, receive, send)

    return dispatch
