"""Opens battles: two submissions reply to one conversation."""

import asyncio
import secrets
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from datetime import UTC, datetime
from typing import NamedTuple

from anyio.to_thread import run_sync

from blocks.concurrency import gather
from domain.arena.battle import Battle, BattleRequest
from domain.chat.conversation import Conversation, Reply
from domain.errors import (
    Conflict,
    EndpointFailure,
    EndpointTimeout,
    Interrupted,
    Overloaded,
    PaddockError,
    ReplicaError,
    Unavailable,
)
from domain.submission.submission import Developer, Submission
from services.arena.absences import Absences
from services.arena.matchmaker import Matchmaker
from services.context import Context
from services.serving.chat import chat, chat_when_awake
from services.serving.replicas import fit_together

MAX_QUEUED = 256  # battles of one voter, address or developer
MAX_ENDPOINT_SECONDS = 30  # that a voter waits for an endpoint
MAX_DRAWS = 3

Pair = tuple[Submission, Submission]


class _NoReply(Exception):
    """Its argument is the id of the endpoint that failed."""


class _Turn(NamedTuple):
    voter: str
    conversation_id: str
    conversation: Conversation


class Battles:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._matchmaker = Matchmaker(context)
        self.absences = Absences()
        self._queued = Counter[str]()
        self._semaphores: dict[str, asyncio.Semaphore] = {}

    async def open(
        self, request: BattleRequest, developer: Developer, address: str | None = None
    ) -> Battle:
        """Each turn draws a new pair, since the vote reveals the previous one.

        `address` limits an anonymous voter, who could get a new identity by deleting a cookie.
        """
        turn = await run_sync(self._turn, request, developer)
        settings = self._context.settings
        limits = {f"voter {turn.voter}": settings.battles_per_voter}
        if address is not None:
            limits[f"address {address}"] = settings.battles_per_address
        elif not developer.admin:
            limits[f"developer {developer.uid}"] = settings.battles_per_developer
        async with AsyncExitStack() as queues:
            for caller, limit in limits.items():
                await queues.enter_async_context(self._queue(caller, limit))
            (a, b), (reply_a, reply_b) = await self._answered_pair(turn.conversation)
        battle = Battle(
            id=secrets.token_hex(16),
            timestamp=datetime.now(UTC),
            developer_uid=developer.uid,
            **turn._asdict(),
            a=a.id,
            b=b.id,
            reply_a=reply_a.model_output,
            reply_b=reply_b.model_output,
            truncated_a=reply_a.truncated,
            truncated_b=reply_b.truncated,
        )
        await run_sync(self._context.ledger.arena.open, battle)
        return battle

    def _turn(self, request: BattleRequest, developer: Developer) -> _Turn:
        arena = self._context.ledger.arena
        voter = arena.pseudonym(developer.uid, request.user_id)
        if request.after is None:
            named = request.conversation_id and (developer.uid, request.conversation_id)
            conversation_id = arena.pseudonym(named or secrets.token_hex())
            return _Turn(voter, conversation_id, request.conversation)
        earlier = arena.battle(request.after, developer.uid)
        conversation = earlier.continued(request.message or "")
        if not request.user_id:
            voter = earlier.voter
        return _Turn(voter, earlier.conversation_id, conversation)

    async def _answered_pair(self, conversation: Conversation) -> tuple[Pair, list[Reply]]:
        """If an endpoint gives no reply, draw another pair. It loses nothing by that."""
        failed: set[str] = set()
        while len(failed) < MAX_DRAWS:
            pair = await run_sync(self._pair, self.absences.current() | failed)
            try:
                return pair, await self._replies(pair, conversation)
            except _NoReply as error:
                failed.add(error.args[0])
        raise Unavailable("Several endpoints have just failed.", "Try again.")

    def _pair(self, absent: frozenset[str]) -> Pair:
        a, b = map(self._context.ledger.submissions.get, self._matchmaker.pick(absent))
        return a, b

    @asynccontextmanager
    async def _queue(self, caller: str, limit: int) -> AsyncIterator[None]:
        """Limit one caller's concurrent battles, so that they cannot crowd out other voters."""
        if self._queued[caller] >= MAX_QUEUED:
            raise Overloaded(f"{MAX_QUEUED} of your battles are waiting.", "Open fewer at once.")
        self._queued[caller] += 1
        try:
            async with self._semaphores.setdefault(caller, asyncio.Semaphore(limit)):
                yield
        finally:
            self._queued[caller] -= 1
            if not self._queued[caller]:
                del self._queued[caller], self._semaphores[caller]

    async def _replies(self, pair: Pair, conversation: Conversation) -> list[Reply]:
        context = self._context
        plans = [plan for submission in pair for plan in submission.planned.replicas]
        # If they cannot both be awake, they take turns in the slots, and the voter waits.
        ask = chat if fit_together(context, plans) else chat_when_awake

        async def answer(submission: Submission) -> Reply:
            try:
                if submission.is_endpoint:
                    return await self._endpoint_reply(submission, conversation)
                return await ask(context, submission, conversation)
            except Unavailable:
                raise
            except (ReplicaError, Interrupted) as error:
                entry = f"A battle was discarded: {error}"
                await run_sync(context.ledger.logs.write, [submission.id], "WARNING", entry)
                raise ReplicaError(
                    "A replica failed, so the battle is void.", "Open another."
                ) from None
            except Conflict:
                raise Unavailable("A submission has just been deactivated.", "Try again.") from None

        return await gather(map(answer, pair))

    async def _endpoint_reply(self, submission: Submission, conversation: Conversation) -> Reply:
        try:
            async with asyncio.timeout(MAX_ENDPOINT_SECONDS):
                reply = await chat(self._context, submission, conversation)
        except TimeoutError:
            error: PaddockError = EndpointTimeout(
                f"The endpoint kept a voter waiting for {MAX_ENDPOINT_SECONDS} s."
            )
        except (EndpointFailure, Overloaded) as failure:
            error = failure
        else:
            self.absences.answered(submission.id)
            return reply
        entry = f"A battle was drawn again: {error.cause}"
        entry += self.absences.after(submission.id, error)
        await run_sync(self._context.ledger.logs.write, [submission.id], "WARNING", entry)
        raise _NoReply(submission.id)
