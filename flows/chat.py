"""A submission's reply, whether it is one model or a blend."""

import random
import time
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from domain.conversation import Conversation, Reply
from domain.errors import Overloaded, Unavailable
from domain.plan import Member, Plan
from domain.submission import Submission
from flows.serving import Replicas, connected
from flows.world import World


def chat(
    world: World, submission: Submission, conversation: Conversation, seed: int | None = None
) -> Reply:
    """Raises `Unavailable` while a replica wakes."""
    submission.require_deployed()
    with connected(world, submission.planned.servings) as replicas:
        return reply(replicas, submission, conversation, seed)


def chat_when_awake(
    world: World,
    submission_id: str,
    conversation: Conversation,
    seed: int | None = None,
    changes: Mapping[str, Any] | None = None,
) -> Reply:
    """`changes` are to its generation parameters."""
    deadline = time.monotonic() + world.settings.request_timeout
    while True:
        submission = world.ledger.submissions.get(submission_id)
        submission.require_deployed()
        try:
            return chat(world, submission.adjusted(changes or {}), conversation, seed)
        except Unavailable as error:
            if isinstance(error, Overloaded) or time.monotonic() > deadline:
                raise
            time.sleep(0.25)


def reply(
    replicas: Replicas, submission: Submission, conversation: Conversation, seed: int | None = None
) -> Reply:
    def ask(member: Member) -> Reply:
        return replicas[member.plan.serving.key].predict(member.request(conversation, seed))

    plan = submission.planned
    if isinstance(plan, Plan):
        return ask(submission.single)
    with ThreadPoolExecutor(plan.asked) as pool:
        replies = list(pool.map(ask, random.Random(seed).sample(plan.members, plan.asked)))
    if len(replies) == 1:
        return replies[0]
    texts = [each.model_output for each in replies]
    choice = replicas[plan.chooser.key].predict(plan.choice(conversation, texts))
    scores = (each.score for each in choice.candidates)
    ranked = (
        r.chosen.model_copy(update={"score": s}) for r, s in zip(replies, scores, strict=True)
    )
    ranking = {"candidates": tuple(ranked), "reward_input": choice.reward_input}
    return replies[texts.index(choice.model_output)].model_copy(update=ranking)
