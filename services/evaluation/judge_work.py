"""A judge run's remaining work: replies to generate, and pairs without a verdict."""

from collections import Counter
from collections.abc import Iterator, Mapping
from itertools import combinations, islice
from typing import NamedTuple

from blocks.host.machine import gpus
from domain.chat.conversation import Conversation
from domain.submission.submission import Submission
from services.context import Context
from services.evaluation.judge_models import BATCH, Case
from services.evaluation.transcripts import Transcripts
from services.serving.replicas import fit_together

MAX_SIDE_BY_SIDE = 4  # A round holds the machine lock, so it must stay short.


class Batch(NamedTuple):
    submission: Submission
    conversations: dict[str, Conversation]  # by key
    remaining: int  # after this batch
    concurrency: int
    keep_awake: list[str]  # the replicas of its round, which must not evict each other
    shared: bool  # Its round has other batches.


def generation_rounds(
    context: Context, missing: Mapping[str, Mapping[str, Conversation]]
) -> Iterator[list[Batch]]:
    """Each round has one batch for each of several submissions that can be awake together.

    Endpoints have rounds of their own, so that the machine is not held while they wait.
    """
    left = {name: dict(conversations) for name, conversations in missing.items()}
    while waiting := [name for name, conversations in left.items() if conversations]:
        group = _side_by_side(context, waiting)
        replicas = [plan.key for submission in group for plan in submission.planned.replicas]
        batches = []
        for each in group:
            taken = {key: left[each.id].pop(key) for key in list(islice(left[each.id], BATCH))}
            concurrency = min(_concurrency(context, each, len(group)), len(taken))
            remaining = len(left[each.id])
            batches.append(Batch(each, taken, remaining, concurrency, replicas, len(group) > 1))
        yield batches


def open_cases(context: Context, transcripts: Transcripts, judge_name: str) -> list[Case]:
    """The pairs without a verdict. One whose verdict could not be parsed gets another try."""
    rulings = context.ledger.judge_runs.rulings(judge_name, all_turns=True)
    decided = {(each.conversation, each.a, each.b) for each in rulings if each.score is not None}
    judging = transcripts.judging
    cases = []
    for start in judging.conversations:
        for turn in range(1, judging.turns + 1):
            key = transcripts.ruling_key(start, turn)
            so_far = {name: transcripts.steps(name, start)[:turn] for name in judging.submissions}
            replied = {
                name: steps
                for name, steps in so_far.items()
                if len(steps) == turn and not steps[-1].reply.failure
            }
            pairs = [
                pair for pair in combinations(sorted(replied), 2) if (key, *pair) not in decided
            ]
            if pairs:
                cases.append(Case(key, turn, replied, pairs))
    return cases


def _concurrency(context: Context, submission: Submission, side_by_side: int) -> int:
    if submission.is_endpoint:
        return submission.endpoint.concurrency
    concurrency = context.settings.score_concurrency
    if context.on_cluster or gpus():
        return concurrency
    return max(1, concurrency // side_by_side)  # They share a CPU, and must not time out.


def _side_by_side(context: Context, submission_ids: list[str]) -> list[Submission]:
    group: list[Submission] = []
    for submission_id in submission_ids[:MAX_SIDE_BY_SIDE]:
        submission = context.ledger.submissions.get(submission_id)
        submission.require_deployed()
        if not group or _has_room(context, group, submission):
            group.append(submission)
    return group


def _has_room(context: Context, group: list[Submission], newcomer: Submission) -> bool:
    """Whether it needs no further replica, or they all fit and leave a slot for chats."""
    if newcomer.is_endpoint != group[0].is_endpoint:
        return False
    awake = {plan.key: plan for each in group for plan in each.planned.replicas}
    needed = awake | {plan.key: plan for plan in newcomer.planned.replicas}
    if len(needed) == len(awake):
        return True
    if not fit_together(context, needed.values()):
        return False
    counts = Counter(plan.gpu_class for plan in needed.values())
    return all(count < context.slots[gpu_class] for gpu_class, count in counts.items())
