"""The playground: chat with your own submission, and inspect the prompt and the candidates."""

from fastapi import APIRouter, Response

from domain.arena.console_chat import Chat
from domain.arena.feedback import FeedbackRequest
from domain.errors import Conflict, NotFound
from domain.submission.submission import Submission
from paddock.api.uploads import FORM_WITH_FILE
from paddock.console.characters import CHARACTERS, character_by_slug
from paddock.console.chats import actions
from paddock.console.chats.answering import answer_after
from paddock.console.chats.rendering import refuse, render
from paddock.console.pages import redirect
from paddock.console.visitor import AllowedVisitor, FormFields, OwnedSubmission, Visitor

router = APIRouter(prefix="/s/{submission_id}/play")

_DEFAULT_CHARACTER = next(iter(CHARACTERS))


@router.get("")
@router.get("/with")
@router.get("/card")
def greet(
    submission: OwnedSubmission, visitor: AllowedVisitor, character: str = _DEFAULT_CHARACTER
) -> Response:
    """The chat is stored with its first message."""
    try:
        return _new_chat_page(visitor, submission, character)
    except NotFound as error:
        return _new_chat_page(visitor, submission, _DEFAULT_CHARACTER, error)


@router.post("/with")
def start_with_character(
    submission: OwnedSubmission, visitor: AllowedVisitor, form: FormFields
) -> Response:
    return actions.start_with_character(visitor, form, submission.id)


@router.post("/card", openapi_extra=FORM_WITH_FILE)
def start_with_file(
    submission: OwnedSubmission, visitor: AllowedVisitor, form: FormFields
) -> Response:
    return actions.start_with_file(visitor, form, submission.id)


@router.get("/chats/{chat_id}")
def show_chat(chat_id: str, submission: OwnedSubmission, visitor: AllowedVisitor) -> Response:
    try:
        chat = actions.own_chat(visitor, chat_id)
    except NotFound as error:
        return _new_chat_page(visitor, submission, _DEFAULT_CHARACTER, error)
    url = actions.url_of(chat)
    if chat.submission_id != submission.id:
        return redirect(url)
    return answer_after(_page(visitor, submission, chat, url), visitor, chat)


@router.post("")
def send_message(
    submission: OwnedSubmission, visitor: AllowedVisitor, form: FormFields
) -> Response:
    return actions.send(visitor, actions.posted_chat(visitor, form, submission.id), form)


@router.post("/thumbs")
def give_feedback(
    submission: OwnedSubmission, visitor: AllowedVisitor, form: FormFields
) -> Response:
    ledger = visitor.context.ledger
    chat = actions.posted_chat(visitor, form, submission.id)
    if chat.submission_id != submission.id:
        raise NotFound(f"That chat is not with {submission.id}.")
    feedback = FeedbackRequest.parse(dict(chat.conversation) | {"thumbs_up": form.get("up")})
    turn = actions.Position.of(form).turn_in(chat)
    try:
        ledger.chats.change(chat.id, lambda stored: stored.with_thumbs(feedback.thumbs_up, turn))
    except Conflict as error:
        return refuse(visitor, actions.url_of(chat), "vote", error)
    voter = ledger.arena.pseudonym(visitor.require_developer().uid, "")
    ledger.feedback.add(submission.id, voter, feedback)
    return redirect(actions.url_of(chat))


def _new_chat_page(
    visitor: Visitor, submission: Submission, slug: str, missing: NotFound | None = None
) -> Response:
    chat = actions.new_chat(character_by_slug(slug).opening, submission.id)
    url = f"{actions.home_of(submission.id)}?character={slug}"
    return _page(visitor, submission, chat, url, missing)


def _page(
    visitor: Visitor, submission: Submission, chat: Chat, url: str, missing: NotFound | None = None
) -> Response:
    return render(
        visitor,
        "playground",
        missing,
        submission=submission,
        chat=chat,
        chat_url=url,
        is_stored=url == actions.url_of(chat),
        characters=CHARACTERS,
        chats=visitor.context.ledger.chats.of(visitor.voter.uid, submission.id),
    )
