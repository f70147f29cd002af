"""Routes for developers: their submissions."""

import asyncio
from collections.abc import AsyncIterator
from typing import Annotated, Any

from fastapi import APIRouter, Body, Depends, Header, Query, Request
from fastapi.responses import StreamingResponse
from pydantic import BeforeValidator

from domain.chat.conversation import ChatReply, ChatRequest
from domain.errors import InvalidInput
from domain.submission.blend import BlendSpec, RewardBlendSpec
from domain.submission.friendliness import Sample
from domain.submission.lifecycle import Status
from domain.submission.record import Info, Record
from domain.submission.spec import Spec
from domain.submission.submission import Submission
from paddock.api.auth import Caller, Own, TheContext, require_admin, require_key
from paddock.api.disconnects import while_connected
from paddock.api.paging import LongPage, Page
from services.context import Context
from services.serving.chat import chat as chat_with
from services.submissions import actions

router = APIRouter(tags=["submissions"])

IdempotencyKey = Annotated[
    str | None,
    Header(
        alias="Idempotency-Key",
        max_length=255,
        pattern=r"^[ -~]*$",
        description="Requests with the same key make one submission.",
    ),
]


class Events(StreamingResponse):
    media_type = "text/event-stream"


def _bare_list(body: object) -> object:
    """Early Chaiverse clients send only the ids."""
    return {"submissions": body} if isinstance(body, list) else body


@router.post("/models/submit")
def submit(
    spec: Spec, context: TheContext, caller: Caller, idempotency_key: IdempotencyKey = None
) -> Record:
    return context.records.get(actions.submit(context, spec, caller, idempotency_key).id)


@router.post("/models/submit_blend")
def submit_blend(
    spec: Annotated[BlendSpec, BeforeValidator(_bare_list), Body()],
    context: TheContext,
    caller: Caller,
    idempotency_key: IdempotencyKey = None,
) -> Record:
    return context.records.get(actions.submit(context, spec, caller, idempotency_key).id)


@router.post("/models/submit_reward_blend")
def submit_reward_blend(
    spec: RewardBlendSpec,
    context: TheContext,
    caller: Caller,
    idempotency_key: IdempotencyKey = None,
) -> Record:
    return context.records.get(actions.submit(context, spec, caller, idempotency_key).id)


@router.post("/models/submit_routed_blend", status_code=422, dependencies=[Depends(require_key)])
def submit_routed_blend() -> None:
    """Always refused."""
    raise InvalidInput("Routed blends are not supported.", "Submit a blend or a reward blend.")


@router.post("/models/submit_function", status_code=422, dependencies=[Depends(require_key)])
def submit_function() -> None:
    """Always refused."""
    raise InvalidInput("Paddock runs no uploaded code.", "Submit a model, or a blend of models.")


@router.get("/models/")
def statuses(context: TheContext, caller: Caller, page: LongPage) -> dict[str, Status]:
    """Newest first."""
    return {each.id: each.status for each in context.ledger.submissions.visible_to(caller, *page)}


@router.get("/submissions")
def records(context: TheContext, caller: Caller, page: Page) -> list[Record]:
    """Whole records, newest first."""
    return context.records.many(
        [each.id for each in context.ledger.submissions.visible_to(caller, *page)]
    )


@router.get("/models/{submission_id}")
def info(submission: Own, context: TheContext) -> Info:
    record = context.records.get(submission.id)
    return Info(**dict(record), logs=context.ledger.logs.lines(submission.id))


@router.get("/models/{submission_id}/logs", response_class=Events)
def logs(
    submission: Own, context: TheContext, last_event_id: Annotated[int, Header(ge=0, lt=2**31)] = 0
) -> StreamingResponse:
    """The log as server-sent events, each a `LogLine`, until no flow has work left."""
    ledger = context.ledger

    async def events(seen: int) -> AsyncIterator[str]:
        while True:
            runs = await asyncio.to_thread(ledger.runs.of, submission.id)
            for line in await asyncio.to_thread(ledger.logs.lines, submission.id, seen):
                seen = line.number
                yield f"id: {seen}\ndata: {line.model_dump_json()}\n\n"
            if not any(run.outcome.open for run in runs):
                return
            yield ": waiting\n\n"
            await asyncio.sleep(0.5)

    return Events(events(last_event_id))


@router.get("/models/{submission_id}/flagged")
def flagged(submission: Own, context: TheContext, page: LongPage) -> list[Sample]:
    """The replies that were classed as not family friendly."""
    return page.of(context.ledger.samples.flagged(submission.id, submission.score))


@router.post("/models/{submission_id}/chat")
async def chat(
    body: ChatRequest, request: Request, submission: Own, context: TheContext
) -> ChatReply:
    reply = await while_connected(request, chat_with(context, submission, body, body.seed))
    return ChatReply(**dict(reply), model_name=submission.name)


@router.post("/models/{submission_id}/resubmit")
def resubmit(
    submission: Own,
    context: TheContext,
    caller: Caller,
    overrides: Annotated[dict[str, Any] | None, Body()] = None,
    idempotency_key: IdempotencyKey = None,
) -> Record:
    """Submit the same spec again, with the fields in the body changed."""
    return context.records.get(
        actions.resubmit(context, submission, overrides or {}, caller, idempotency_key).id
    )


# Chaiverse clients send these four as GET.
@router.get("/models/{submission_id}/deactivate", include_in_schema=False)
@router.post("/models/{submission_id}/deactivate")
def deactivate(submission: Own, context: TheContext, caller: Caller) -> Record:
    return _change(context, submission, Status.INACTIVE, caller.uid)


@router.get("/models/{submission_id}/redeploy", include_in_schema=False)
@router.post("/models/{submission_id}/redeploy")
def redeploy(submission: Own, context: TheContext, caller: Caller) -> Record:
    return _change(context, submission, Status.PENDING, caller.uid)


@router.get("/models/{submission_id}/teardown", include_in_schema=False)
@router.post("/models/{submission_id}/teardown")
def teardown(submission: Own, context: TheContext, caller: Caller) -> Record:
    return _change(context, submission, Status.TORNDOWN, caller.uid)


@router.get("/models/{submission_id}/evaluate", include_in_schema=False)
@router.post("/models/{submission_id}/evaluate")
def evaluate(
    submission: Own,
    context: TheContext,
    gpu: Annotated[str | None, Query(description="Only profile, on this GPU class.")] = None,
) -> Record:
    """Add samples to the score, and profile again unless a sound profile exists."""
    if gpu:
        actions.profile_on(context, submission, gpu)
    else:
        actions.evaluate(context, submission)
    return context.records.get(submission.id)


@router.post("/models/{submission_id}/pin", dependencies=[Depends(require_admin)])
def pin(submission: Own, context: TheContext, caller: Caller) -> Record:
    """Keep it from being retired."""
    actions.pin(context, submission, True, caller.uid)
    return context.records.get(submission.id)


@router.post("/models/{submission_id}/unpin", dependencies=[Depends(require_admin)])
def unpin(submission: Own, context: TheContext, caller: Caller) -> Record:
    actions.pin(context, submission, False, caller.uid)
    return context.records.get(submission.id)


def _change(context: Context, submission: Submission, status: Status, actor: str) -> Record:
    return context.records.get(actions.change_status(context, submission, status, actor).id)
