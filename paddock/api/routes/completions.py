"""Routes for OpenAI's clients. A model is a submission's id."""

import json
import secrets
import time

from fastapi import APIRouter, Request
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import Response

from blocks.concurrency import gather
from domain.chat.conversation import Reply
from domain.submission.lifecycle import Status
from domain.submission.submission import Submission
from paddock.api.auth import Caller, Own, TheContext
from paddock.api.disconnects import while_connected
from paddock.api.schemas.completions import Completion, CompletionRequest, Model, Models
from services.serving.chat import chat_when_awake

router = APIRouter(prefix="/v1", tags=["openai"])


@router.get("/models")
def models(context: TheContext, caller: Caller) -> Models:
    """Your submissions that are deployed."""
    deployed = context.ledger.submissions.with_status(Status.DEPLOYED)
    return Models(data=tuple(map(_model, filter(caller.can_access, deployed))))


@router.get("/models/{submission_id}")
def model(submission: Own) -> Model:
    return _model(submission)


@router.post(
    "/chat/completions",
    response_model=Completion,
    responses={200: {"content": {"text/event-stream": {}}}},
)
async def complete(
    body: CompletionRequest, request: Request, context: TheContext, caller: Caller
) -> Completion | Response:
    """It waits for a sleeping replica. With `stream`, the chosen reply comes word by word."""
    submission = await run_in_threadpool(context.ledger.submissions.get, body.model)
    caller.require_access(submission)

    async def ask(number: int) -> Reply:
        seed = None if body.seed is None else (body.seed + number) % 2**63
        return await chat_when_awake(context, submission, body.conversation, seed, body.changes)

    replies = await while_connected(request, gather(map(ask, range(body.n or 1))))
    name = f"chatcmpl-{secrets.token_hex(12)}"
    completion = Completion.of(name, int(time.time()), body.model, replies)
    if not body.stream:
        return completion
    chunks = completion.chunks(bool(body.stream_options and body.stream_options.include_usage))
    events = (f"data: {data}\n\n" for data in (*map(json.dumps, chunks), "[DONE]"))
    return Response("".join(events), media_type="text/event-stream")


def _model(submission: Submission) -> Model:
    created = int(submission.timestamp.timestamp())
    return Model(id=submission.id, created=created, owned_by=submission.developer.uid)
