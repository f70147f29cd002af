"""What a judging still lacks: batches of replies to generate, and pairs without a verdict."""

from collections.abc import Iterator
from itertools import combinations

from domain.evaluation.judging import Judging
from domain.submission.submission import Submission
from services.context import Context
from services.evaluation.judge_models import BATCH, Case
from services.serving.replicas import fit_together

MAX_SIDE_BY_SIDE = 4  # A round holds the machine lock, so it must stay short.

Round = list[tuple[Submission, list[str]]]  # each submission, and its conversations' keys


def generation_rounds(context: Context, judging: Judging) -> Iterator[Round]:
    """Each round has one batch for each of several submissions that can be awake together."""
    missing = {}
    for submission_id in judging.submissions:
        stored = context.ledger.judge_runs.replies(submission_id)
        missing[submission_id] = [key for key in judging.conversations if key not in stored]
    while waiting := [submission_id for submission_id, keys in missing.items() if keys]:
        group = _side_by_side(context, waiting)
        yield [(submission, missing[submission.id][:BATCH]) for submission in group]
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
        replicas = [plan for each in (*group, submission) for plan in each.planned.replicas]
        if not group or fit_together(context, replicas):
            group.append(submission)
    return group
