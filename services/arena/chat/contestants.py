"""The submissions that the model `arena` draws from."""

import asyncio
import random
import time
from collections.abc import Collection
from contextlib import AbstractAsyncContextManager, nullcontext
from typing import NamedTuple
from weakref import WeakValueDictionary

from anyio.to_thread import run_sync

from domain.errors import Unavailable
from domain.ids import content_key
from domain.submission.submission import Developer, Submission
from services.arena.absences import Absences
from services.arena.matchmaker import Matchmaker
from services.context import Context

POLL_SECONDS = 0.25


class Draw(NamedTuple):
    submission: Submission
    pool: str  # the key of the set that it was drawn from


class Contestants:
    def __init__(self, context: Context, absences: Absences) -> None:
        self._context = context
        self._matchmaker = Matchmaker(context)
        self._queues: WeakValueDictionary[str, asyncio.Semaphore] = WeakValueDictionary()
        self.absences = absences

    def queue(self, developer: Developer) -> AbstractAsyncContextManager[None]:
        """A key may keep as many of other people's models busy as with its battles."""
        if developer.admin:
            return nullcontext()
        limit = 2 * self._context.settings.battles_per_developer
        return self._queues.setdefault(developer.uid, asyncio.Semaphore(limit))

    async def draw(self, preferred: str | None = None) -> Draw:
        """If all are asleep, wake one and wait for it."""
        deadline = time.monotonic() + self._context.settings.request_timeout
        while not (drawn := await self.draw_awake(preferred=preferred)):
            if time.monotonic() > deadline:
                raise Unavailable("No contestant has woken in time.", "Try again.")
            await run_sync(self._matchmaker.wake_one, self.absences.current())
            await asyncio.sleep(POLL_SECONDS)
        return drawn

    async def draw_awake(
        self, without: Collection[str] = (), preferred: str | None = None
    ) -> Draw | None:
        """Draw uniformly, and independently of earlier draws, as the keep rates' fit assumes."""
        awake = await run_sync(self._matchmaker.awake, self.absences.current())
        pool = sorted(set(awake).difference(without))
        if not pool:
            return None
        name = preferred if preferred in pool else random.choice(pool)
        submission = await run_sync(self._context.ledger.submissions.get, name)
        return Draw(submission, content_key("pool", pool))

    async def rotate(self) -> None:
        await run_sync(self._matchmaker.rotate, self.absences.current())
