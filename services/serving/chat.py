"""A submission's reply, whether it is one model or a blend."""

import asyncio
import random
import time
from collections.abc import Mapping
from typing import Any, Protocol

from anyio.to_thread import run_sync

from blocks.concurrency import gather
from domain.chat.conversation import Conversation, ReplicaRequest, Reply
from domain.errors import Outage, Overloaded, Unavailable
from domain.submission.plan import Member, Plan
from domain.submission.submission import Submission
from services.context import Context
from services.serving.traffic import admitted, connected


class Predictor(Protocol):
    async def predict(self, request: ReplicaRequest) -> Reply: ...


async def chat(
    context: Context, submission: Submission, conversation: Conversation, seed: int | None = None
) -> Reply:
    """Reply at once, or raise `Unavailable` while a replica wakes."""
    submission.require_deployed()
    with admitted(context, submission.planned.replicas):
        async with connected(context, submission.planned.replicas) as replicas:
            return await _reply(replicas, submission, conversation, seed)


async def chat_when_awake(
    context: Context,
    submission: Submission,
    conversation: Conversation,
    seed: int | None = None,
    changes: Mapping[str, Any] | None = None,
) -> Reply:
    """Wait for sleeping replicas, and reply. `changes` override the generation parameters."""
    deadline = time.monotonic() + context.settings.request_timeout
    while True:
        submission.require_deployed()
        try:
            return await chat(context, submission.with_params(changes or {}), conversation, seed)
        except Unavailable as error:
            if isinstance(error, (Overloaded, Outage)) or time.monotonic() > deadline:
                raise
        with admitted(context, submission.planned.replicas):
            await asyncio.sleep(0.25)
            submission = await run_sync(context.ledger.submissions.get, submission.id)


def reply(
    replicas: Mapping[str, Predictor],
    submission: Submission,
    conversation: Conversation,
    seed: int | None = None,
) -> Reply:
    """A synchronous `chat`, for a flow that already holds the replicas' slots."""
    return asyncio.run(_reply(replicas, submission, conversation, seed))


async def _reply(
    replicas: Mapping[str, Predictor],
    submission: Submission,
    conversation: Conversation,
    seed: int | None,
) -> Reply:
    async def ask(member: Member) -> Reply:
        return await replicas[member.plan.replica.key].predict(member.request(conversation, seed))

    plan = submission.planned
    if isinstance(plan, Plan):
        return await ask(submission.single)
    members = random.Random(seed).sample(plan.members, plan.asked)
    replies = await gather(map(ask, members))
    if len(replies) == 1:
        return replies[0]
    texts = [each.model_output for each in replies]
    choice = await replicas[plan.ranker_replica.key].predict(plan.choice(conversation, texts))
    candidates = tuple(
        member_reply.chosen.model_copy(update={"score": ranked.score})
        for member_reply, ranked in zip(replies, choice.candidates, strict=True)
    )
    winner = replies[texts.index(choice.model_output)]
    return winner.model_copy(update={"candidates": candidates, "reward_input": choice.reward_input})
