"""Validates, stores and starts judge requests, from the API or from Prefect's UI."""

import math
import secrets
from datetime import UTC, datetime

from domain.errors import Conflict, Forbidden, InvalidInput
from domain.evaluation.judging import (
    NO_JUDGE,
    Consistency,
    JudgedBoard,
    Judging,
    JudgingRequest,
    conversation_key,
    judge_board_name,
)
from domain.evaluation.probes import probes
from domain.submission.lifecycle import Status
from domain.submission.submission import Developer
from services.context import Context
from services.runs.subjects import JudgingSubject

BUILT_IN_CONVERSATIONS = 50


def record(
    context: Context, request: JudgingRequest, developer: Developer, needs_judge: bool = True
) -> Judging:
    ledger = context.ledger
    settings = context.settings
    if request.judge_repo and not developer.admin:
        raise Forbidden("Only an admin may choose the judge.")
    repo = request.judge_repo or settings.judge_repo
    if needs_judge and not (repo or settings.judge_url):
        raise Conflict("There is no judge.", NO_JUDGE)

    contestants = [ledger.submissions.get(name) for name in dict.fromkeys(request.submissions)]
    if not contestants:
        deployed = ledger.submissions.with_status(Status.DEPLOYED)
        contestants = [each for each in deployed if developer.can_access(each)]
    if len(contestants) < 2:
        raise InvalidInput(f"Judging needs two different submissions, but got {len(contestants)}.")

    built_in = [probe.conversation for probe in probes() if not probe.provoking]
    chosen = request.conversations or built_in[: request.limit or BUILT_IN_CONVERSATIONS]
    conversations = {conversation_key(each): each for each in chosen[: request.limit]}
    verdicts = len(conversations) * math.comb(len(contestants), 2)
    if verdicts > settings.judge_limit and not developer.admin:
        raise Forbidden(
            f"That would be {verdicts:,} verdicts, and the limit is {settings.judge_limit:,}.",
            "Name fewer submissions, or lower --limit.",
        )
    for contestant in contestants:
        developer.require_access(contestant)
        if conversations.keys() - ledger.judge_runs.replies(contestant.id).keys():
            contestant.require_deployed()

    judging = Judging(
        id=secrets.token_hex(6),
        timestamp=datetime.now(UTC),
        developer_uid=developer.uid,
        submissions=tuple(contestant.id for contestant in contestants),
        conversations=tuple(conversations),
        judge_repo=repo,
    )
    ledger.judge_runs.create(judging, conversations)
    return judging


def start(context: Context, judging: Judging) -> None:
    JudgingSubject(context, "judge", judging).start_if_queued()


def judged_board(context: Context, judge: str) -> JudgedBoard:
    return JudgedBoard(
        judge=judge,
        consistency=Consistency.of(context.ledger.judge_runs.rulings(judge)),
        standings=tuple(
            context.ledger.leaderboards.standings(None, judge_board_name(judge)).values()
        ),
    )
