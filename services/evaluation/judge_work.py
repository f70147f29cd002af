"""A judge run's remaining work: replies to generate, and pairs without a verdict."""

from collections import Counter
from collections.abc import Iterator
from itertools import combinations
from typing import NamedTuple

from blocks.host.machine import gpus
from domain.evaluation.judging import Judging
from domain.submission.submission import Submission
from services.context import Context
from services.evaluation.judge_models import BATCH, Case
from services.serving.replicas import fit_together

MAX_SIDE_BY_SIDE = 4  # A round holds the machine lock, so it must stay short.


class Batch(NamedTuple):
    submission: Submission
    conversations: list[str]  # their keys
    concurrency: int
    keep_awake: list[str]  # the replicas of its round, which must not evict each other


def generation_rounds(context: Context, judging: Judging) -> Iterator[list[Batch]]:
    """Each round has one batch for each of several submissions that can be awake together."""
    missing = {}
    for submission_id in judging.submissions:
        stored = context.ledger.judge_runs.replies(submission_id)
        missing[submission_id] = [key for key in judging.conversations if key not in stored]
    while waiting := [submission_id for submission_id, keys in missing.items() if keys]:
        group = _side_by_side(context, waiting)
        replicas = [plan.key for submission in group for plan in submission.planned.replicas]
        concurrency = context.settings.score_concurrency
        if not (context.on_cluster or gpus()):  # They share a CPU, and must not time out.
            concurrency = max(1, concurrency // len(group))
        yield [Batch(each, missing[each.id][:BATCH], concurrency, replicas) for each in group]
        for submission in group:
            del missing[submission.id][:BATCH]


def open_cases(context: Context, judging: Judging, judge_name: str) -> list[Case]:
    """The pairs without a verdict. One whose verdict could not be parsed gets another try."""
    judge_runs = context.ledger.judge_runs
    rulings = judge_runs.rulings(judge_name)
    decided = {(each.conversation, each.a, each.b) for each in rulings if each.score is not None}
    names = sorted(judging.submissions)
    replies = {name: judge_runs.replies(name) for name in names}
    cases = []
    for key, conversation in judge_runs.conversations(judging).items():
        pairs = [pair for pair in combinations(names, 2) if (key, *pair) not in decided]
        if pairs:
            texts = {name: replies[name][key] for name in names}
            cases.append(Case(key, conversation, texts, pairs))
    return cases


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
    awake = {plan.key: plan for each in group for plan in each.planned.replicas}
    needed = awake | {plan.key: plan for plan in newcomer.planned.replicas}
    if len(needed) == len(awake):
        return True
    if not fit_together(context, needed.values()):
        return False
    counts = Counter(plan.gpu_class for plan in needed.values())
    return all(count < context.slots[gpu_class] for gpu_class, count in counts.items())
