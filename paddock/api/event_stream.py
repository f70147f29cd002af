"""A stream of server-sent events whose HTTP status is decided by its first event."""

import json
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress
from typing import Any

from fastapi import Request, Response
from fastapi.sse import EventSourceResponse, format_sse_event
from starlette.types import Receive, Scope, Send

from domain.errors import Cancelled, explain
from paddock.api.disconnects import while_connected
from paddock.api.errors import Error, Problem


class EventStream(Response):
    """OpenAI's format: JSON events, then `[DONE]`.

    An error before the first event is raised, and so keeps its status. A later one is the last
    event. A disconnect cancels the generator, also while it has yielded nothing.
    """

    media_type = EventSourceResponse.media_type

    def __init__(self, events: AsyncGenerator[dict[str, Any]]) -> None:
        self._events = events
        self.status_code = 200
        self.background = None
        # Proxies would otherwise hold the events back.
        self.init_headers({"Cache-Control": "no-cache", "X-Accel-Buffering": "no"})

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_event(data: str, more: bool = True) -> None:
            body = format_sse_event(data_str=data)
            await send({"type": "http.response.body", "body": body, "more_body": more})

        async def send_rest(first_event: dict[str, Any]) -> None:
            await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
            await send_event(json.dumps(first_event))
            try:
                async for event in self._events:
                    await send_event(json.dumps(event))
            except Exception as error:
                body = Error(error=Problem(message=str(explain(error))))
                await send_event(json.dumps(body.model_dump()), more=False)
            else:
                await send_event("[DONE]", more=False)

        request = Request(scope, receive)
        async with aclosing(self._events):
            first_event = await while_connected(request, anext(self._events))
            with suppress(Cancelled):  # The response has begun, and nobody is left to tell.
                await while_connected(request, send_rest(first_event))
