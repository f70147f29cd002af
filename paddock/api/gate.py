"""What every request passes before its route: its caller's rate, and the bound on its body."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from fastapi import Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.routing import APIRoute
from starlette.routing import BaseRoute, Match
from starlette.types import ASGIApp, Receive, Scope, Send

from blocks.settings import Settings
from domain.errors import PaddockError
from domain.submission.submission import Developer
from paddock.api.auth import NoKey, identify, key_in
from paddock.api.bodies import bounded
from paddock.api.rates import address_of, rates_of
from paddock.api.uploads import LARGE_BODY

DEVELOPERS_SHARE = 16  # Parsed, JSON takes many times its size, and developers are strangers.


@dataclass(frozen=True)
class Gate:
    app: ASGIApp
    settings: Settings
    routes: Sequence[BaseRoute]
    refuse: Callable[[Request, Exception], Response]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or _is_exempt(scope["path"]):
            return await self.app(scope, receive, send)
        request = Request(scope, receive)
        try:
            receive = await self._admit(request)
        except PaddockError as error:
            scope["route"] = self._route(scope)
            refusal = await run_in_threadpool(self.refuse, request, error)
            return await refusal(scope, receive, send)
        return await self.app(scope, receive, send)

    async def _admit(self, request: Request) -> Receive:
        key = key_in(request)
        caller = await run_in_threadpool(identify, request, key) if key else NoKey()
        rates_of(request).request(
            key if isinstance(caller, Developer) else None, address_of(request)
        )

        route = self._route(request.scope) if request.method != "GET" else None
        megabytes, setting = self.settings.max_body_mb, "max_body_mb"
        if route and LARGE_BODY.items() <= (route.openapi_extra or {}).items():
            if not isinstance(caller, Developer):  # FastAPI would read JSON before it asks who.
                raise caller
            megabytes, setting = self.settings.max_upload_mb, "max_upload_mb"
            if not caller.admin:
                megabytes /= DEVELOPERS_SHARE
                setting += f", of which a developer has 1/{DEVELOPERS_SHARE}"
        return bounded(request, megabytes, setting, is_json=bool(route and route.body_field))

    def _route(self, scope: Scope) -> APIRoute | None:
        found = next((each for each in self.routes if each.matches(scope)[0] is Match.FULL), None)
        return found if isinstance(found, APIRoute) else None


def _is_exempt(path: str) -> bool:
    """None reads a body."""
    return path in ("/health", "/health/live") or path.startswith("/static/")
