"""OpenAI-compatible routes. The model name is a submission id."""

import json
import secrets
import time

from fastapi import APIRouter, Request
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import Response
from fastapi.sse import EventSourceResponse, format_sse_event

from blocks.concurrency import gather
from domain.chat.conversation import Reply
from domain.submission.lifecycle import Status
from domain.submission.submission import Submission
from paddock.api.auth import ContextDep, CurrentDeveloper, OwnedSubmission
from paddock.api.disconnects import while_connected
from paddock.api.schemas.completions import Completion, CompletionRequest, Model, Models
from services.serving.chat import chat_when_awake

router = APIRouter(prefix="/v1", tags=["openai"])


@router.get("/models")
def models(context: ContextDep, caller: CurrentDeveloper) -> Models:
    """List your deployed submissions."""
    deployed = context.ledger.submissions.with_status(Status.DEPLOYED)
    return Models(data=tuple(_model(each) for each in deployed if caller.can_access(each)))


@router.get("/models/{submission_id}")
def model(submission: OwnedSubmission) -> Model:
    """Get one of your submissions as an OpenAI model object."""
    return _model(submission)


@router.post(
    "/chat/completions",
    response_model=Completion,
    responses={200: {"content": {EventSourceResponse.media_type: {}}}},
)
async def complete(
    body: CompletionRequest, request: Request, context: ContextDep, caller: CurrentDeveloper
) -> Completion | Response:
    """Create a chat completion, first waking the replica if it is asleep.

    With `stream`, the chosen reply is sent word by word once it is complete.
    """
    submission = await run_in_threadpool(context.ledger.submissions.get, body.model)
    caller.require_access(submission)

    async def generate(index: int) -> Reply:
        seed = None if body.seed is None else (body.seed + index) % 2**63
        return await chat_when_awake(context, submission, body.conversation, seed, body.overrides)

    generations = (generate(index) for index in range(body.n or 1))
    replies = await while_connected(request, gather(generations))
    completion_id = f"chatcmpl-{secrets.token_hex(12)}"
    completion = Completion.of(completion_id, int(time.time()), body.model, replies)
    if not body.stream:
        return completion

    # FastAPI only frames events for generator routes, and this route can also return JSON.
    with_usage = bool(body.stream_options and body.stream_options.include_usage)
    events = [format_sse_event(data_str=json.dumps(each)) for each in completion.chunks(with_usage)]
    events.append(format_sse_event(data_str="[DONE]"))
    return Response(b"".join(events), media_type=EventSourceResponse.media_type)


def _model(submission: Submission) -> Model:
    created = int(submission.timestamp.timestamp())
    return Model(id=submission.id, created=created, owned_by=submission.developer.uid)
