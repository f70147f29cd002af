"""Validates, stores and starts judge requests, from the API or from Prefect's UI."""

import math
import secrets
from datetime import UTC, datetime

from blocks.settings import Settings
from domain.chat.conversation import Conversation
from domain.errors import Forbidden, InvalidInput
from domain.evaluation.exchange import StoredReply
from domain.evaluation.judging import (
    LOGGED,
    Judging,
    JudgingRequest,
    conversation_key,
    logged_id,
)
from domain.evaluation.probes import probes
from domain.formats.logged_replies import LoggedReply
from domain.submission.lifecycle import Status
from domain.submission.submission import Developer, Submission
from services.context import Context
from services.runs.subjects import JudgingSubject

BUILT_IN_CONVERSATIONS = 50


def record(context: Context, request: JudgingRequest, developer: Developer) -> Judging:
    ledger = context.ledger
    repo, rubric = _judge(context.settings, request, developer)
    conversations, logged = _conversations(request)
    contestants = _contestants(context, request, developer, logged)
    verdicts = len(conversations) * request.turns * math.comb(len(contestants), 2)
    if verdicts > context.settings.judge_limit and not developer.admin:
        raise Forbidden(
            f"That would be {verdicts:,} verdicts, and the limit is "
            f"{context.settings.judge_limit:,}.",
            "Name fewer submissions, or lower --limit.",
        )
    for name, submission in contestants.items():
        if submission and conversations.keys() - ledger.judge_runs.replies(name).keys():
            submission.require_deployed()

    judging = Judging(
        id=secrets.token_hex(6),
        timestamp=datetime.now(UTC),
        developer_uid=developer.uid,
        submissions=tuple(contestants),
        conversations=tuple(conversations),
        judge_repo=repo,
        rubric=rubric,
        turns=request.turns,
        user=_user(context, request, developer),
    )
    if logged and not ledger.judge_runs.replies(logged_id(logged)).keys() >= logged.keys():
        replies = {key: StoredReply(text=text) for key, text in logged.items()}
        ledger.judge_runs.save_replies(logged_id(logged), replies)
    ledger.judge_runs.create(judging, conversations)
    return judging


def start(context: Context, judging: Judging) -> None:
    JudgingSubject(context, "judge", judging).start_if_queued()


def _judge(
    settings: Settings, request: JudgingRequest, developer: Developer
) -> tuple[str | None, str | None]:
    """The reward model that judges, if one does, and the rubric of a chat model."""
    if request.judge_repo and not developer.admin:
        raise Forbidden("Only an admin may choose the judge.")
    repo = request.judge_repo or settings.judge_repo
    if settings.judge_url and not repo:
        return None, request.rubric or settings.judge_rubric or None
    if request.rubric:
        raise InvalidInput(
            f"The judge is {repo or 'the default ranker'}, which cannot read a rubric.",
            "Only a chat model can: use the settings judge_url and judge_model.",
        )
    return repo, None


def _conversations(request: JudgingRequest) -> tuple[dict[str, Conversation], dict[str, str]]:
    """The conversations by key, and the replies of `logged` if it takes part."""
    if not request.has_logged:
        built_in = [probe.conversation for probe in probes() if not probe.provoking]
        chosen = request.conversations or built_in[: request.limit or BUILT_IN_CONVERSATIONS]
        return {conversation_key(each): each for each in chosen[: request.limit]}, {}
    if not request.conversations:
        raise InvalidInput("`logged` needs a chat log.", "Name one with --conversations.")
    if request.turns > 1:
        raise InvalidInput("Logged replies cannot carry a conversation on.", "Leave out --turns.")
    conversations = {}
    logged = {}
    for conversation, reply in map(LoggedReply.of, request.conversations[: request.limit]):
        key = conversation_key(conversation)
        conversations[key] = conversation
        logged[key] = reply
    return conversations, logged


def _contestants(
    context: Context, request: JudgingRequest, developer: Developer, logged: dict[str, str]
) -> dict[str, Submission | None]:
    submissions = context.ledger.submissions
    found: dict[str, Submission | None] = {}
    for name in request.submissions:
        if name == LOGGED:
            found[logged_id(logged)] = None
        else:
            submission = submissions.get(name)
            developer.require_access(submission)
            found[submission.id] = submission
    if not found:
        deployed = submissions.with_status(Status.DEPLOYED)
        found = {each.id: each for each in deployed if developer.can_access(each)}
    if len(found) == 1 and len(set(request.submissions)) > 1:
        names = " and ".join(dict.fromkeys(request.submissions))
        raise InvalidInput(f"{names} are the same submission.", "Name two different ones.")
    if len(found) < 2:
        raise InvalidInput(f"Judging needs two different submissions, but got {len(found)}.")
    return found


def _user(context: Context, request: JudgingRequest, developer: Developer) -> str | None:
    if not request.user:
        return None
    if request.turns == 1:
        raise InvalidInput("A simulated user speaks only after the first turn.", "Add --turns N.")
    submission = context.ledger.submissions.get(request.user)
    developer.require_access(submission)
    submission.require_deployed()
    return submission.id
