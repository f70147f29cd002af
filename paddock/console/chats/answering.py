"""Gets the reply to a stored message, after the page that asked for it has been sent.

Each view of a waiting chat makes one attempt, unless one is running. So the reply does not depend
on any connection, and a chat that nobody looks at wakes no replica.
"""

import asyncio
import logging
from contextlib import suppress
from typing import NoReturn

from fastapi import Response
from fastapi.concurrency import run_in_threadpool
from starlette.background import BackgroundTask

from blocks.concurrency import first
from blocks.ledger.chats import Chats
from domain.arena.battle import BattleRequest
from domain.arena.console_chat import Chat, Setback
from domain.errors import (
    Cancelled,
    Conflict,
    InvalidInput,
    NotFound,
    Outage,
    Overloaded,
    PaddockError,
    Unavailable,
    explain,
)
from paddock.console.visitor import Visitor
from services.arena.battles import Battles
from services.serving.chat import chat as chat_with

CLAIM_SECONDS = 15  # If the process dies, another takes over after this long.
RETRY_SECONDS = 1


def answer_after(response: Response, visitor: Visitor, chat: Chat) -> Response:
    if chat.needs_reply:
        response.background = BackgroundTask(_answer, visitor, chat)
    return response


async def _answer(visitor: Visitor, chat: Chat) -> None:
    chats = visitor.context.ledger.chats
    # The chat has moved on or been deleted, or the ledger is down and the claim will lapse.
    with suppress(Cancelled, NotFound, Outage):
        if not await run_in_threadpool(chats.claim, chat, CLAIM_SECONDS):
            return
        outcome = await first(_attempt(visitor, chat), _keep_claim(chats, chat))
        await run_in_threadpool(_store, chats, chat, outcome)


async def _keep_claim(chats: Chats, chat: Chat) -> NoReturn:
    while True:
        await asyncio.sleep(CLAIM_SECONDS / 3)
        if not await run_in_threadpool(chats.renew, chat, CLAIM_SECONDS):
            raise Cancelled("The chat no longer needs this reply.")


def _store(chats: Chats, asked: Chat, outcome: Chat) -> None:
    def if_still_waiting(stored: Chat) -> Chat:
        return outcome if stored.turn == asked.turn and stored.waiting else stored

    if chats.change(asked.id, if_still_waiting).needs_reply:
        chats.renew(asked, RETRY_SECONDS)


async def _attempt(visitor: Visitor, chat: Chat) -> Chat:
    try:
        if chat.submission_id:
            return await _ask_submission(visitor, chat, chat.submission_id)
        return await _ask_arena(visitor, chat)
    except PaddockError as error:
        return chat.with_setback(_setback(visitor, chat, error))
    except Exception as error:  # If it escaped, the user would wait for good.
        logging.getLogger(__name__).exception("A chat's reply failed")
        return chat.with_setback(_setback(visitor, chat, explain(error)))


async def _ask_submission(visitor: Visitor, chat: Chat, submission_id: str) -> Chat:
    submission = await run_in_threadpool(visitor.context.ledger.submissions.get, submission_id)
    return chat.with_reply(await chat_with(visitor.context, submission, chat.conversation))


async def _ask_arena(visitor: Visitor, chat: Chat) -> Chat:
    battles: Battles = visitor.request.app.state.battles
    request = BattleRequest.parse(dict(chat.conversation) | {"conversation_id": chat.id})
    return chat.with_battle(await battles.open(request, visitor.voter, visitor.anonymous_address))


def _setback(visitor: Visitor, chat: Chat, error: PaddockError) -> Setback:
    if isinstance(error, Overloaded | Outage):
        return Setback(kind="busy")
    if isinstance(error, Unavailable):
        return Setback(kind="waking")
    if chat.submission_id or isinstance(error, InvalidInput):
        return Setback(kind="failed", detail=str(visitor.redact(error)))
    if isinstance(error, Conflict):
        return Setback(kind="too_few_models")
    # A voter can do nothing about a replica's failure, which is in its submission's log.
    return Setback(kind="failed")
