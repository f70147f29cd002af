"""Chat completions of the model `arena`, which an unnamed contestant answers."""

import asyncio
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from dataclasses import replace
from typing import Any

from fastapi import Request, Response
from fastapi.concurrency import run_in_threadpool

from blocks.concurrency import gather
from domain.arena.keeps.turn import MODEL_NAME
from domain.chat.conversation import Reply
from domain.errors import NotFound
from domain.submission.submission import Developer
from paddock.api.completion_chunks import chunks
from paddock.api.disconnects import while_connected
from paddock.api.event_stream import EventStream
from paddock.api.rate_limits import client_address
from paddock.api.schemas.completion_requests import ChatCompletionRequest
from paddock.api.schemas.completions import ChatCompletion
from services.arena.chat.choice import Choice
from services.arena.chat.contestants import Contestants
from services.arena.chat.tracking import Chatter, Tracker
from services.context import Context

_NO_BIAS = "logit_bias and token bans were ignored: token ids differ between contestants."


def require_arena_model(context: Context) -> None:
    if not context.settings.arena_model:
        raise NotFound(
            f"The model {MODEL_NAME} is turned off.",
            "An operator turns it on with the setting arena_model.",
        )


class ArenaCompletion:
    """One request."""

    def __init__(
        self, body: ChatCompletionRequest, request: Request, context: Context, caller: Developer
    ) -> None:
        self._body = body
        self._request = request
        self._context = context
        self._caller = caller
        self._contestants: Contestants = request.app.state.contestants
        query = body.query()
        overrides = {name: value for name, value in query.overrides.items() if name != "logit_bias"}
        self._query = replace(query, overrides=overrides)
        self._tracker = Tracker(context.ledger, self._chatter(), query.conversation)
        self._completion = ChatCompletion(model=MODEL_NAME)
        self._choices: list[Choice] = []
        self._recorded = False

    async def respond(self) -> ChatCompletion | Response:
        body = self._body
        author = await run_in_threadpool(self._tracker.follow)
        for index in range(body.n or 1):
            query = replace(self._query, seed=body.seed_for(index))
            choice = Choice(self._context, self._contestants, self._caller, query, author)
            self._choices.append(choice)
        if body.stream:
            return EventStream(self._chunks())
        generations = gather(choice.generate() for choice in self._choices)
        return await self._finish(await while_connected(self._request, generations))

    def _chatter(self) -> Chatter:
        headers = self._request.headers
        user_id = self._body.user_id or headers.get("X-OpenWebUI-User-Id", "")
        chat_id = headers.get("X-OpenWebUI-Chat-Id", "")
        return Chatter(self._caller.uid, user_id, chat_id, client_address(self._request))

    async def _chunks(self) -> AsyncGenerator[dict[str, Any]]:
        generators = [choice.generate for choice in self._choices]
        events = chunks(self._completion, generators, self._body.with_usage, self._finish)
        try:
            async with aclosing(events):
                async for event in events:
                    yield event
        except (GeneratorExit, asyncio.CancelledError):
            # People stop a reply that they dislike, or keep its start, so it counts too.
            if any(choice.has_streamed for choice in self._choices):
                await self._record()
            raise

    async def _finish(self, replies: Sequence[Reply]) -> ChatCompletion:
        """Record the replies before the response ends, since the next request may hold one."""
        await self._record()
        # Not before the reply: with one slot, it would put the drawn contestant to sleep.
        await self._contestants.rotate()
        warnings = [_NO_BIAS] if "logit_bias" in self._body.overrides else []
        for choice in self._choices:
            warnings += self._body.warnings_for(choice.drawn.submission, self._query)
        changes = {"warnings": tuple(dict.fromkeys(warnings))}
        return self._completion.model_copy(update=changes).finished(replies)

    async def _record(self) -> None:
        if self._recorded:
            return
        self._recorded = True
        offers = (choice.offer(index) for index, choice in enumerate(self._choices))
        await run_in_threadpool(self._tracker.record, [offer for offer in offers if offer])
