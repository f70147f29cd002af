"""Routes for creating, reading and managing submissions."""

import asyncio
from collections.abc import AsyncIterator
from typing import Annotated, Any

from fastapi import APIRouter, Body, Depends, Header, Query, Request
from fastapi.sse import EventSourceResponse, ServerSentEvent
from pydantic import BeforeValidator

from domain.chat.conversation import ChatReply
from domain.errors import InvalidInput
from domain.submission.blend import BlendSpec, RewardBlendSpec
from domain.submission.endpoint import EndpointSpec
from domain.submission.friendliness import Sample
from domain.submission.lifecycle import Status
from domain.submission.record import Info, Record
from domain.submission.spec import Spec
from domain.submission.submission import Submission
from paddock.api.auth import (
    ContextDep,
    CurrentDeveloper,
    OwnedSubmission,
    require_admin,
    require_key,
)
from paddock.api.disconnects import while_connected
from paddock.api.paging import LargePageDep, PageDep
from paddock.api.schemas.conversations import ChatRequest
from services.context import Context
from services.serving.chat import chat as chat_with
from services.submissions import actions

router = APIRouter(tags=["submissions"])

LOG_POLL_SECONDS = 0.5

IdempotencyKey = Annotated[
    str | None,
    Header(
        alias="Idempotency-Key",
        max_length=255,
        pattern=r"^[ -~]*$",
        description="Makes retries safe: requests with the same key create one submission.",
    ),
]


def _wrap_id_list(body: object) -> object:
    """Early Chaiverse clients send just a list of ids."""
    return {"submissions": body} if isinstance(body, list) else body


@router.post("/models/submit")
def submit(
    spec: Spec,
    context: ContextDep,
    caller: CurrentDeveloper,
    idempotency_key: IdempotencyKey = None,
) -> Record:
    """Submit a model. It is deployed in the background."""
    return context.records.get(actions.submit(context, spec, caller, idempotency_key).id)


@router.post("/models/submit_endpoint", dependencies=[Depends(require_admin)])
def submit_endpoint(
    spec: EndpointSpec,
    context: ContextDep,
    caller: CurrentDeveloper,
    idempotency_key: IdempotencyKey = None,
) -> Record:
    """Submit a model that an OpenAI-compatible server runs. Admins only."""
    return context.records.get(actions.submit(context, spec, caller, idempotency_key).id)


@router.post("/models/submit_blend")
def submit_blend(
    spec: Annotated[BlendSpec, BeforeValidator(_wrap_id_list), Body()],
    context: ContextDep,
    caller: CurrentDeveloper,
    idempotency_key: IdempotencyKey = None,
) -> Record:
    """Submit a blend, in which each reply comes from a randomly chosen member."""
    return context.records.get(actions.submit(context, spec, caller, idempotency_key).id)


@router.post("/models/submit_reward_blend")
def submit_reward_blend(
    spec: RewardBlendSpec,
    context: ContextDep,
    caller: CurrentDeveloper,
    idempotency_key: IdempotencyKey = None,
) -> Record:
    """Submit a reward blend, in which a ranker picks the best of the members' replies."""
    return context.records.get(actions.submit(context, spec, caller, idempotency_key).id)


@router.post("/models/submit_routed_blend", status_code=422, dependencies=[Depends(require_key)])
def submit_routed_blend() -> None:
    """A Chaiverse route that Paddock does not support. Always returns 422."""
    raise InvalidInput("Routed blends are not supported.", "Submit a blend or a reward blend.")


@router.post("/models/submit_function", status_code=422, dependencies=[Depends(require_key)])
def submit_function() -> None:
    """A Chaiverse route that Paddock does not support. Always returns 422."""
    raise InvalidInput("Paddock runs no uploaded code.", "Submit a model, or a blend of models.")


@router.get("/models/")
def statuses(
    context: ContextDep, caller: CurrentDeveloper, page: LargePageDep
) -> dict[str, Status]:
    """Map the ids of your submissions to their statuses, newest first."""
    submissions = context.ledger.submissions.visible_to(caller, page.limit, page.offset)
    return {submission.id: submission.status for submission in submissions}


@router.get("/submissions")
def records(context: ContextDep, caller: CurrentDeveloper, page: PageDep) -> list[Record]:
    """List the full records of your submissions, newest first."""
    submissions = context.ledger.submissions.visible_to(caller, page.limit, page.offset)
    return context.records.many([submission.id for submission in submissions])


@router.get("/models/{submission_id}")
def info(submission: OwnedSubmission, context: ContextDep) -> Info:
    """Get a submission's record and its log."""
    record = context.records.get(submission.id)
    return Info(**dict(record), logs=context.ledger.logs.lines(submission.id))


@router.get("/models/{submission_id}/logs", response_class=EventSourceResponse)
async def logs(
    submission: OwnedSubmission,
    context: ContextDep,
    last_event_id: Annotated[int, Header(ge=0, lt=2**31)] = 0,
) -> AsyncIterator[ServerSentEvent]:
    """Stream the log as server-sent events, one `LogLine` each, until all its runs have ended."""
    ledger = context.ledger
    last_sent = last_event_id
    while True:
        # Read the runs first, so that no line is lost if the last run ends between the two reads.
        runs = await asyncio.to_thread(ledger.runs.latest, submission.id)
        for line in await asyncio.to_thread(ledger.logs.lines, submission.id, last_sent):
            last_sent = line.number
            yield ServerSentEvent(data=line, id=str(line.number))
        if not any(run.outcome.open for run in runs):
            return
        await asyncio.sleep(LOG_POLL_SECONDS)


@router.get("/models/{submission_id}/flagged")
def flagged(submission: OwnedSubmission, context: ContextDep, page: LargePageDep) -> list[Sample]:
    """List the sampled replies that the classifier flagged as not family friendly."""
    return page.slice(context.ledger.samples.flagged(submission.id, submission.score))


@router.post("/models/{submission_id}/chat")
async def chat(
    body: ChatRequest, request: Request, submission: OwnedSubmission, context: ContextDep
) -> ChatReply:
    """Generate the next reply in a conversation."""
    reply = await while_connected(request, chat_with(context, submission, body, body.seed))
    return ChatReply(**dict(reply), model_name=submission.name)


@router.post("/models/{submission_id}/resubmit")
def resubmit(
    submission: OwnedSubmission,
    context: ContextDep,
    caller: CurrentDeveloper,
    overrides: Annotated[dict[str, Any] | None, Body()] = None,
    idempotency_key: IdempotencyKey = None,
) -> Record:
    """Submit the same spec again, with the fields in the body changed."""
    new = actions.resubmit(context, submission, overrides or {}, caller, idempotency_key)
    return context.records.get(new.id)


# Chaiverse clients send these four as GET.
@router.get("/models/{submission_id}/deactivate", include_in_schema=False)
@router.post("/models/{submission_id}/deactivate")
def deactivate(
    submission: OwnedSubmission, context: ContextDep, caller: CurrentDeveloper
) -> Record:
    """Stop serving a submission, but keep its weights so that it can be redeployed."""
    return _change_status(context, submission, Status.INACTIVE, caller.uid)


@router.get("/models/{submission_id}/redeploy", include_in_schema=False)
@router.post("/models/{submission_id}/redeploy")
def redeploy(submission: OwnedSubmission, context: ContextDep, caller: CurrentDeveloper) -> Record:
    """Deploy an inactive submission again."""
    return _change_status(context, submission, Status.PENDING, caller.uid)


@router.get("/models/{submission_id}/teardown", include_in_schema=False)
@router.post("/models/{submission_id}/teardown")
def teardown(submission: OwnedSubmission, context: ContextDep, caller: CurrentDeveloper) -> Record:
    """Permanently release a submission's replica and weights. Its record and log are kept."""
    return _change_status(context, submission, Status.TORNDOWN, caller.uid)


@router.get("/models/{submission_id}/evaluate", include_in_schema=False)
@router.post("/models/{submission_id}/evaluate")
def evaluate(
    submission: OwnedSubmission,
    context: ContextDep,
    gpu: Annotated[str | None, Query(description="Only profile, on this GPU class.")] = None,
) -> Record:
    """Add samples to the family-friendly score, and profile speed unless a valid profile exists."""
    if gpu:
        actions.profile_on(context, submission, gpu)
    else:
        actions.evaluate(context, submission)
    return context.records.get(submission.id)


@router.post("/models/{submission_id}/pin", dependencies=[Depends(require_admin)])
def pin(submission: OwnedSubmission, context: ContextDep, caller: CurrentDeveloper) -> Record:
    """Protect a submission from automatic retirement. Admins only."""
    actions.pin(context, submission, True, caller.uid)
    return context.records.get(submission.id)


@router.post("/models/{submission_id}/unpin", dependencies=[Depends(require_admin)])
def unpin(submission: OwnedSubmission, context: ContextDep, caller: CurrentDeveloper) -> Record:
    """Allow a submission to be retired again. Admins only."""
    actions.pin(context, submission, False, caller.uid)
    return context.records.get(submission.id)


def _change_status(context: Context, submission: Submission, status: Status, actor: str) -> Record:
    return context.records.get(actions.change_status(context, submission, status, actor).id)
