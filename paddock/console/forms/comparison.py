"""The form that starts a comparison."""

import re

from fastapi import Response
from fastapi.concurrency import run_in_threadpool
from pydantic import ValidationError

from domain.errors import Conflict, Forbidden, InvalidInput, NotFound, PaddockError
from domain.evaluation.judging import LOGGED, MAX_TURNS, JudgingOptions, JudgingRequest
from domain.formats.conversation_file import ConversationFile, read_conversations
from domain.submission.lifecycle import Status
from paddock.api.uploads import max_body_bytes, process_upload
from paddock.console.forms.refusals import IN_PLACE, Fields, Problems, Refusal, validation_problems
from paddock.console.pages import page, redirect
from paddock.console.visitor import Visitor
from services.context import Context
from services.evaluation import judge_requests

_MODEL_FIELDS = ("a", "b", "user")
_OPTIONS = ("limit", "turns", "user", "rubric")


def show(visitor: Visitor, fields: Fields, refusal: Refusal | None = None) -> Response:
    deployed = _deployed(visitor)
    # A model that was chosen stays chosen. Its stored replies may be enough to compare it.
    chosen = {fields[name] for name in _MODEL_FIELDS if fields.get(name, "") not in ("", LOGGED)}
    return page(
        visitor,
        "compare",
        refusal.status if refusal else 200,
        values=fields,
        refusal=refusal,
        problems=refusal.problems if refusal else {},
        submissions=deployed | {name: name for name in sorted(chosen - deployed.keys())},
        lacks_file=bool(visitor.upload) and IN_PLACE not in fields,
        logged=LOGGED,
        max_turns=MAX_TURNS,
        built_in=judge_requests.BUILT_IN_CONVERSATIONS,
        takes_rubric=bool(visitor.context.settings.judge_url),
    )


async def send(visitor: Visitor, fields: Fields) -> Response:
    result = await _try_to_start(visitor, fields)
    if isinstance(result, Response):
        return result
    return await run_in_threadpool(show, visitor, fields, Refusal(result))


async def _try_to_start(visitor: Visitor, fields: Fields) -> Response | Problems:
    options = _options(fields)
    if not isinstance(options, JudgingOptions):
        return options
    try:
        file = await _uploaded_conversations(visitor, with_reply=options.has_logged)
    except InvalidInput as error:
        return {"file": str(error)}
    try:
        return await run_in_threadpool(_start, visitor, options, file)
    except (InvalidInput, Forbidden, NotFound, Conflict) as error:
        return _problems(error, fields)


def _deployed(visitor: Visitor) -> dict[str, str]:
    if visitor.developer is None:
        return {}
    submissions = visitor.context.ledger.submissions.with_status(Status.DEPLOYED)
    return {each.id: each.name for each in reversed(submissions) if visitor.owns(each)}


def _options(fields: Fields) -> JudgingOptions | Problems:
    contestants = [fields.get("a", ""), fields.get("b", "")]
    if not all(contestants) or contestants[0] == contestants[1]:
        return {"b" if contestants[0] else "a": "Choose two different contestants."}
    given = {name: fields[name] for name in _OPTIONS if fields.get(name)}
    try:
        return JudgingOptions.model_validate({"submissions": contestants, **given})
    except ValidationError as error:
        return validation_problems(error.errors(), _OPTIONS)


def _problems(error: PaddockError, fields: Fields) -> Problems:
    """An error belongs to the field whose model it names, or whose flag its remedy names."""
    for name in _MODEL_FIELDS:
        if fields.get(name) in re.findall(r"[\w-]+_v\d+", error.cause):
            return {name: str(error)}
    for name in _OPTIONS:
        if f"--{name}" in error.remedy:
            return {name: error.cause}
    return {"": str(error)}


async def _uploaded_conversations(visitor: Visitor, with_reply: bool) -> ConversationFile:
    if visitor.upload is None:
        if with_reply:
            raise InvalidInput("Logged replies need a chat log.", "Choose a conversation file.")
        return ConversationFile([], [])
    max_bytes = max_body_bytes(visitor.request)
    return await process_upload(visitor.context, _read, visitor.upload, max_bytes, with_reply)


def _read(
    _: Context, content: bytes, name: str, max_bytes: int, with_reply: bool
) -> ConversationFile:
    return read_conversations(content, name, max_bytes, with_reply)


def _start(visitor: Visitor, options: JudgingOptions, file: ConversationFile) -> Response:
    conversations = file.conversations[: options.limit]
    request = JudgingRequest.parse(dict(options) | {"conversations": conversations})
    judging = judge_requests.record(visitor.context, request, visitor.require_developer())
    judge_requests.start(visitor.context, judging)
    if file.warnings:  # They are not stored, so a redirect would lose them.
        return page(visitor, "comparison_started", judging=judging, warnings=file.warnings)
    return redirect(f"/compare/{judging.id}")
