"""OpenAI-compatible routes. The model name is a submission id, an alias, or `arena`."""

from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

from fastapi import APIRouter, Request, Response
from fastapi.concurrency import run_in_threadpool

from blocks.concurrency import gather
from domain.arena.keeps.turn import MODEL_NAME
from domain.errors import InvalidInput
from domain.submission.lifecycle import Status
from domain.submission.submission import Developer, Submission
from paddock.api.arena_model import ArenaCompletion, require_arena_model
from paddock.api.auth import ContextDep, CurrentDeveloper, OwnedSubmission
from paddock.api.completion_chunks import chunks
from paddock.api.disconnects import while_connected
from paddock.api.event_stream import EventStream
from paddock.api.schemas.completion_requests import ChatCompletionRequest, TextCompletionRequest
from paddock.api.schemas.completions import ChatCompletion, Model, Models, TextCompletion
from services.context import Context
from services.serving.chat import answer_when_awake

router = APIRouter(tags=["openai"])

C = TypeVar("C", ChatCompletion, TextCompletion)
_MAY_STREAM: dict[int | str, dict[str, Any]] = {200: {"content": {EventStream.media_type: {}}}}
MAX_SUGGESTED_MODELS = 10
_ARENA = Model(id=MODEL_NAME, created=0, owned_by="paddock")


@router.get("/v1/models")
@router.get("/v1/model/list", include_in_schema=False)  # where SillyTavern's TabbyAPI type looks
def models(context: ContextDep, caller: CurrentDeveloper) -> Models:
    """List your deployed submissions, then their aliases, and `arena` if it is turned on."""
    deployed = {each.id: each for each in _deployed(context, caller)}
    by_alias = {
        alias.name: deployed[alias.submission_id]
        for alias in context.ledger.aliases.visible_to(caller)
        if alias.submission_id in deployed
    }
    listed = [_model(name, each) for name, each in (deployed | by_alias).items()]
    if context.settings.arena_model:
        listed.append(_ARENA)
    return Models(data=tuple(listed))


@router.get(f"/v1/models/{MODEL_NAME}")
def arena_model(context: ContextDep, caller: CurrentDeveloper) -> Model:
    """Get the model `arena` as an OpenAI model object, if it is turned on."""
    require_arena_model(context)
    return _ARENA


@router.get("/v1/models/{submission_id}")
def model(submission_id: str, submission: OwnedSubmission) -> Model:
    """Get one of your submissions as an OpenAI model object."""
    return _model(submission_id, submission)


@router.post("/v1/chat/completions", response_model=ChatCompletion, responses=_MAY_STREAM)
async def complete(
    body: ChatCompletionRequest, request: Request, context: ContextDep, caller: CurrentDeveloper
) -> ChatCompletion | Response:
    """Create a chat completion, first waking the replica if it is asleep.

    With `stream`, tokens are sent as they are made if `best_of` is 1 or sampling is greedy.
    Otherwise the chosen reply is sent once the candidates have been ranked.

    The model `arena` is answered by a contestant drawn at random, and stores its replies.
    """
    if body.model == MODEL_NAME:
        require_arena_model(context)
        return await ArenaCompletion(body, request, context, caller).respond()
    return await _complete(ChatCompletion, body, request, context, caller)


@router.post("/v1/completions", response_model=TextCompletion, responses=_MAY_STREAM)
@router.post("/completion", response_model=TextCompletion, responses=_MAY_STREAM)
async def complete_text(
    body: TextCompletionRequest, request: Request, context: ContextDep, caller: CurrentDeveloper
) -> TextCompletion | Response:
    """Continue a prompt, without the submission's formatter and stopping words.

    It wakes the replica and streams as a chat completion does. `/completion` is the same route, at
    the path that SillyTavern's llama.cpp type posts to.
    """
    if body.model == MODEL_NAME:
        raise InvalidInput(
            f"The model {MODEL_NAME} takes messages, since contestants' prompt formats differ.",
            "Use /v1/chat/completions. In SillyTavern, choose the API Chat Completion.",
        )
    return await _complete(TextCompletion, body, request, context, caller)


async def _complete(
    kind: type[C],
    body: ChatCompletionRequest | TextCompletionRequest,
    request: Request,
    context: Context,
    caller: Developer,
) -> C | Response:
    submission = await run_in_threadpool(_submission, context, caller, body.model)
    submission.require_deployed()
    query = body.query()
    query.check(submission, context.settings.engine)
    warnings = body.warnings_for(submission, query)
    completion = kind(model=submission.id, warnings=tuple(dict.fromkeys(warnings)))

    queries = [replace(query, seed=body.seed_for(choice)) for choice in range(body.n or 1)]
    choices = [partial(answer_when_awake, context, submission, each) for each in queries]
    if body.stream:
        return EventStream(chunks(completion, choices, body.with_usage))
    replies = await while_connected(request, gather(generate() for generate in choices))
    return completion.finished(replies)


def _submission(context: Context, caller: Developer, name: str) -> Submission:
    """Clients made for servers of one model send no name."""
    if name:
        submission = context.ledger.submissions.get(name)
        caller.require_access(submission)
        return submission
    deployed = _deployed(context, caller)
    if len(deployed) == 1:
        return deployed[0]
    names = ", ".join(each.id for each in deployed[:MAX_SUGGESTED_MODELS])
    raise InvalidInput(
        f"model: is missing, and you have {len(deployed)} deployed submissions.",
        f"Name one, such as: {names}." if names else "Submit a model first.",
    )


def _deployed(context: Context, caller: Developer) -> list[Submission]:
    deployed = context.ledger.submissions.with_status(Status.DEPLOYED)
    return [each for each in deployed if caller.can_access(each)]


def _model(name: str, submission: Submission) -> Model:
    created = int(submission.timestamp.timestamp())
    return Model(id=name, created=created, owned_by=submission.developer.uid)
