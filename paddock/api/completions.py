"""Routes for OpenAI's clients. A model is a submission's id."""

import json
import secrets
import time
from concurrent.futures import ThreadPoolExecutor

from fastapi import APIRouter
from fastapi.responses import Response

from domain.completions import Completion, CompletionRequest, Model, Models
from domain.conversation import Reply
from domain.lifecycle import Status
from domain.submission import Submission
from flows.chat import chat_when_awake
from paddock.api.auth import Caller, Own, TheWorld

router = APIRouter(prefix="/v1", tags=["openai"])


@router.get("/models")
def models(world: TheWorld, caller: Caller) -> Models:
    """Your submissions that are deployed."""
    deployed = world.ledger.submissions.with_status(Status.DEPLOYED)
    return Models(data=tuple(map(_model, filter(caller.may_touch, deployed))))


@router.get("/models/{submission_id}")
def model(submission: Own) -> Model:
    return _model(submission)


@router.post(
    "/chat/completions",
    response_model=Completion,
    responses={200: {"content": {"text/event-stream": {}}}},
)
def complete(request: CompletionRequest, world: TheWorld, caller: Caller) -> Completion | Response:
    """It waits for a sleeping replica. With `stream`, the chosen reply comes word by word."""
    caller.require_own(world.ledger.submissions.get(request.model))

    def ask(number: int) -> Reply:
        seed = None if request.seed is None else (request.seed + number) % 2**63
        return chat_when_awake(world, request.model, request.conversation, seed, request.changes)

    with ThreadPoolExecutor(count := request.n or 1) as pool:
        replies = list(pool.map(ask, range(count)))
    name = f"chatcmpl-{secrets.token_hex(12)}"
    completion = Completion.of(name, int(time.time()), request.model, replies)
    if not request.stream:
        return completion
    chunks = completion.chunks(
        bool(request.stream_options and request.stream_options.include_usage)
    )
    events = (f"data: {data}\n\n" for data in (*map(json.dumps, chunks), "[DONE]"))
    return Response("".join(events), media_type="text/event-stream")


def _model(submission: Submission) -> Model:
    created = int(submission.timestamp.timestamp())
    return Model(id=submission.id, created=created, owned_by=submission.developer.uid)
