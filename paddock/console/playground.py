"""The playground: chat with your own submission, and inspect the prompt and the candidates."""

from fastapi import APIRouter, Response
from fastapi.concurrency import run_in_threadpool

from domain.arena.feedback import FeedbackRequest
from domain.chat.conversation import Conversation
from domain.errors import InvalidInput, PaddockError, Unavailable
from domain.submission.submission import Submission
from paddock.api.disconnects import while_connected
from paddock.api.uploads import FORM_WITH_FILE
from paddock.console.characters import CHARACTERS, Character, character_by_slug, uploaded_chat
from paddock.console.pages import page
from paddock.console.visitor import AllowedVisitor, FormFields, OwnedSubmission, Visitor
from services.serving.chat import chat as chat_with

router = APIRouter(prefix="/s/{submission_id}/play")

_DEFAULT_CHARACTER = next(iter(CHARACTERS))


@router.get("")
@router.get("/with")
@router.get("/card")
def start_chat(
    submission: OwnedSubmission, visitor: AllowedVisitor, character: str = _DEFAULT_CHARACTER
) -> Response:
    return _page(visitor, submission, character_by_slug(character).opening)


@router.post("/with")
def start_custom_chat(
    submission: OwnedSubmission, visitor: AllowedVisitor, form: FormFields
) -> Response:
    try:
        chat = Character.from_form(form).opening
    except InvalidInput as error:
        return _page(visitor, submission, Conversation(), error, character_values=form)
    return _page(visitor, submission, chat)


@router.post("/card", openapi_extra=FORM_WITH_FILE)
def start_chat_from_file(submission: OwnedSubmission, visitor: AllowedVisitor) -> Response:
    try:
        chat, draft, warnings = uploaded_chat(visitor)
    except InvalidInput as error:
        return _page(visitor, submission, Conversation(), card_error=error)
    return _page(visitor, submission, chat, draft=draft, warnings=warnings)


@router.post("")
async def send_message(
    submission: OwnedSubmission, visitor: AllowedVisitor, form: FormFields
) -> Response:
    chat = Conversation.parse_json(form.get("conversation", ""))
    message = form.get("message", "").strip()
    try:
        if not message:
            raise InvalidInput("Write a message first.")
        asked = chat.followed_by("user", message)
        reply = await while_connected(
            visitor.request, chat_with(visitor.context, submission, asked)
        )
    except PaddockError as error:
        shown = visitor.redact(error)
        return await run_in_threadpool(_page, visitor, submission, chat, shown, draft=message)
    answered = asked.followed_by(chat.bot_name, reply.model_output)
    return await run_in_threadpool(_page, visitor, submission, answered, reply=reply)


@router.post("/thumbs")
def give_feedback(
    submission: OwnedSubmission, visitor: AllowedVisitor, form: FormFields
) -> Response:
    ledger = visitor.context.ledger
    chat = Conversation.parse_json(form.get("conversation", ""))
    feedback = FeedbackRequest.parse(dict(chat) | {"thumbs_up": form.get("up")})
    voter = ledger.arena.pseudonym(visitor.require_developer().uid, "")
    ledger.feedback.add(submission.id, voter, feedback)
    return _page(visitor, submission, chat, thumb=feedback.thumbs_up)


def _page(
    visitor: Visitor,
    submission: Submission,
    chat: Conversation,
    error: PaddockError | None = None,
    **extra: object,
) -> Response:
    variables: dict[str, object] = {
        "submission": submission,
        "chat": chat,
        "characters": CHARACTERS,
        "error": error,
        "transient": isinstance(error, Unavailable),
        "reply": None,
        "thumb": None,
        "draft": "",
        "character_values": {},
        "card_error": None,
        "warnings": (),
    }
    return page(visitor, "playground", 200, **variables | extra)
