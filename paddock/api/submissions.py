"""Routes for developers: their submissions."""

import asyncio
from collections.abc import AsyncIterator
from typing import Annotated, Any

from fastapi import APIRouter, Body, Depends, Header, Query, Request
from fastapi.responses import StreamingResponse
from pydantic import BeforeValidator

from domain.blend import BlendSpec, RewardBlendSpec
from domain.conversation import ChatReply, ChatRequest
from domain.errors import InvalidInput
from domain.friendliness import Sample
from domain.lifecycle import Status
from domain.record import Info, Record
from domain.spec import Spec
from domain.submission import Submission
from flows import actions
from flows.chat import chat as chat_with
from flows.world import World
from paddock.api.auth import Caller, Own, TheWorld, require_admin, require_key
from paddock.api.disconnects import while_connected
from paddock.api.paging import LongPage, Page

router = APIRouter(tags=["submissions"])

Once = Annotated[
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
def submit(spec: Spec, world: TheWorld, caller: Caller, once: Once = None) -> Record:
    return world.records.get(actions.submit(world, spec, caller, once).id)


@router.post("/models/submit_blend")
def submit_blend(
    spec: Annotated[BlendSpec, BeforeValidator(_bare_list), Body()],
    world: TheWorld,
    caller: Caller,
    once: Once = None,
) -> Record:
    return world.records.get(actions.submit(world, spec, caller, once).id)


@router.post("/models/submit_reward_blend")
def submit_reward_blend(
    spec: RewardBlendSpec, world: TheWorld, caller: Caller, once: Once = None
) -> Record:
    return world.records.get(actions.submit(world, spec, caller, once).id)


@router.post("/models/submit_routed_blend", status_code=422, dependencies=[Depends(require_key)])
def submit_routed_blend() -> None:
    """Always refused."""
    raise InvalidInput("Routed blends are not supported.", "Submit a blend or a reward blend.")


@router.post("/models/submit_function", status_code=422, dependencies=[Depends(require_key)])
def submit_function() -> None:
    """Always refused."""
    raise InvalidInput("Paddock runs no uploaded code.", "Submit a model, or a blend of models.")


@router.get("/models/")
def statuses(world: TheWorld, caller: Caller, page: LongPage) -> dict[str, Status]:
    """Newest first."""
    return {each.id: each.status for each in world.ledger.submissions.visible_to(caller, *page)}


@router.get("/submissions")
def records(world: TheWorld, caller: Caller, page: Page) -> list[Record]:
    """Whole records, newest first."""
    return world.records.many(
        [each.id for each in world.ledger.submissions.visible_to(caller, *page)]
    )


@router.get("/models/{submission_id}")
def info(submission: Own, world: TheWorld) -> Info:
    record = world.records.get(submission.id)
    return Info(**dict(record), logs=world.ledger.journal.lines(submission.id))


@router.get("/models/{submission_id}/logs", response_class=Events)
def logs(
    submission: Own, world: TheWorld, last_event_id: Annotated[int, Header(ge=0, lt=2**31)] = 0
) -> StreamingResponse:
    """The log as server-sent events, each a `LogLine`, until no flow has work left."""
    journal = world.ledger.journal

    async def events(seen: int) -> AsyncIterator[str]:
        while True:
            runs = await asyncio.to_thread(journal.runs, submission.id)
            for line in await asyncio.to_thread(journal.lines, submission.id, seen):
                seen = line.number
                yield f"id: {seen}\ndata: {line.model_dump_json()}\n\n"
            if not any(run.outcome.open for run in runs):
                return
            yield ": waiting\n\n"
            await asyncio.sleep(0.5)

    return Events(events(last_event_id))


@router.get("/models/{submission_id}/flagged")
def flagged(submission: Own, world: TheWorld, page: LongPage) -> list[Sample]:
    """The replies that were classed as not family friendly."""
    return page.of(world.ledger.samples.flagged(submission.id, submission.score))


@router.post("/models/{submission_id}/chat")
async def chat(body: ChatRequest, request: Request, submission: Own, world: TheWorld) -> ChatReply:
    reply = await while_connected(request, chat_with(world, submission, body, body.seed))
    return ChatReply(**dict(reply), model_name=submission.name)


@router.post("/models/{submission_id}/resubmit")
def resubmit(
    submission: Own,
    world: TheWorld,
    caller: Caller,
    overrides: Annotated[dict[str, Any] | None, Body()] = None,
    once: Once = None,
) -> Record:
    """Submit the same spec again, with the fields in the body changed."""
    return world.records.get(actions.resubmit(world, submission, overrides or {}, caller, once).id)


# Chaiverse clients send these four as GET.
@router.get("/models/{submission_id}/deactivate", include_in_schema=False)
@router.post("/models/{submission_id}/deactivate")
def deactivate(submission: Own, world: TheWorld, caller: Caller) -> Record:
    return _change(world, submission, Status.INACTIVE, caller.uid)


@router.get("/models/{submission_id}/redeploy", include_in_schema=False)
@router.post("/models/{submission_id}/redeploy")
def redeploy(submission: Own, world: TheWorld, caller: Caller) -> Record:
    return _change(world, submission, Status.PENDING, caller.uid)


@router.get("/models/{submission_id}/teardown", include_in_schema=False)
@router.post("/models/{submission_id}/teardown")
def teardown(submission: Own, world: TheWorld, caller: Caller) -> Record:
    return _change(world, submission, Status.TORNDOWN, caller.uid)


@router.get("/models/{submission_id}/evaluate", include_in_schema=False)
@router.post("/models/{submission_id}/evaluate")
def evaluate(
    submission: Own,
    world: TheWorld,
    gpu: Annotated[str | None, Query(description="Only profile, on this GPU class.")] = None,
) -> Record:
    """Add samples to the score, and profile again unless a sound profile exists."""
    if gpu:
        actions.profile_on(world, submission, gpu)
    else:
        actions.evaluate(world, submission)
    return world.records.get(submission.id)


@router.post("/models/{submission_id}/pin", dependencies=[Depends(require_admin)])
def pin(submission: Own, world: TheWorld, caller: Caller) -> Record:
    """Keep it from being retired."""
    actions.pin(world, submission, True, caller.uid)
    return world.records.get(submission.id)


@router.post("/models/{submission_id}/unpin", dependencies=[Depends(require_admin)])
def unpin(submission: Own, world: TheWorld, caller: Caller) -> Record:
    actions.pin(world, submission, False, caller.uid)
    return world.records.get(submission.id)


def _change(world: World, submission: Submission, status: Status, actor: str) -> Record:
    return world.records.get(actions.change_status(world, submission, status, actor).id)
