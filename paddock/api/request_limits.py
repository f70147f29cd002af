"""Middleware that applies the rate limit and the body size limit to each request."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from fastapi import Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.routing import APIRoute
from starlette.middleware.body_limit import RequestBodyLimitMiddleware
from starlette.routing import BaseRoute, Match
from starlette.types import ASGIApp, Receive, Scope, Send

from blocks.settings import Settings
from domain.errors import PaddockError
from domain.submission.submission import Developer
from paddock.api.auth import MissingKey, identify, key_from_headers
from paddock.api.rate_limits import client_address, rate_limiter
from paddock.api.uploads import FORM_WITH_FILE, LARGE_BODY

# Non-admins get this fraction of `max_upload_mb`: they are untrusted, and parsed JSON takes many
# times its size in memory.
DEVELOPER_UPLOAD_DIVISOR = 16


class BodyLimit(NamedTuple):
    megabytes: float
    setting: str

    def error(self) -> PaddockError:
        return PaddockError(
            f"The body is larger than {self.megabytes:g} MB.",
            f"Send less, or raise the setting {self.setting}.",
        )


@dataclass(frozen=True)
class RequestLimitsMiddleware:
    """The body limit depends on the caller, so FastAPI's fixed `max_body_size` cannot set it."""

    app: ASGIApp
    settings: Settings
    routes: Sequence[BaseRoute]
    handle_error: Callable[[Request, Exception], Response]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or _is_exempt(scope["path"]):
            return await self.app(scope, receive, send)
        request = Request(scope, receive)
        try:
            key = key_from_headers(request)
            caller = await run_in_threadpool(identify, request, key) if key else MissingKey()
            valid_key = key if isinstance(caller, Developer) else None
            rate_limiter(request).count_request(valid_key, client_address(request))
            limit = self._body_limit(request, caller)
        except PaddockError as error:
            scope["route"] = self._match_route(scope)  # for the error format and the metrics
            response = await run_in_threadpool(self.handle_error, request, error)
            return await response(scope, receive, send)

        async def app(scope: Scope, limited_receive: Receive, _: Send) -> None:
            # The limiter's own `send` would replace our error response with plain text.
            await self.app(scope, limited_receive, send)

        request.state.body_limit = limit  # for the message of a 413
        limiter = RequestBodyLimitMiddleware(app, max_body_size=round(limit.megabytes * 1e6))
        return await limiter(scope, receive, send)

    def _body_limit(self, request: Request, caller: Developer | PaddockError) -> BodyLimit:
        non_admins = BodyLimit(
            self.settings.max_upload_mb / DEVELOPER_UPLOAD_DIVISOR,
            f"max_upload_mb (non-admins get 1/{DEVELOPER_UPLOAD_DIVISOR} of it)",
        )
        if self._route_has(request, FORM_WITH_FILE):
            return non_admins
        if not self._route_has(request, LARGE_BODY):
            return BodyLimit(self.settings.max_body_mb, "max_body_mb")
        if isinstance(caller, PaddockError):
            raise caller  # FastAPI would read a JSON body before it checks the key.
        if caller.admin:
            return BodyLimit(self.settings.max_upload_mb, "max_upload_mb")
        return non_admins

    def _route_has(self, request: Request, mark: dict[str, object]) -> bool:
        if request.method == "GET":
            return False
        route = self._match_route(request.scope)
        if route is None or route.openapi_extra is None:
            return False
        return mark.items() <= route.openapi_extra.items()

    def _match_route(self, scope: Scope) -> APIRoute | None:
        for route in self.routes:
            match, _ = route.matches(scope)
            if match is Match.FULL and isinstance(route, APIRoute):
                return route
        return None


def _is_exempt(path: str) -> bool:
    """Health probes and static files are not rate limited, and never read a body."""
    return path in ("/health", "/health/live") or path.startswith("/static/")
