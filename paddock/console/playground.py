"""The playground: chat with one's own submission, and see how each reply came about."""

from fastapi import APIRouter, Response
from fastapi.concurrency import run_in_threadpool

from domain.arena.feedback import FeedbackRequest
from domain.chat.conversation import Conversation
from domain.errors import InvalidInput, PaddockError, Unavailable
from domain.submission.submission import Submission
from paddock.api.disconnects import while_connected
from paddock.console.characters import CHARACTERS, Character, named
from paddock.console.pages import page
from paddock.console.visitor import Form, Guest, Own, Visitor
from services.serving.chat import chat as chat_with

router = APIRouter(prefix="/s/{submission_id}/play")


@router.get("")
@router.get("/with")
def begin(submission: Own, visitor: Guest, character: str = next(iter(CHARACTERS))) -> Response:
    return _page(visitor, submission, named(character).opening)


@router.post("/with")
def begin_with_own(submission: Own, visitor: Guest, form: Form) -> Response:
    try:
        chat = Character.parse({name: text.strip() for name, text in form.items()}).opening
    except InvalidInput as error:
        return _page(visitor, submission, Conversation(), error, typed=form)
    return _page(visitor, submission, chat)


@router.post("")
async def say(submission: Own, visitor: Guest, form: Form) -> Response:
    chat, message = (
        Conversation.parse_json(form.get("conversation", "")),
        form.get("message", "").strip(),
    )
    try:
        if not message:
            raise InvalidInput("Write a message first.")
        asked = chat.followed_by("user", message)
        reply = await while_connected(
            visitor.request, chat_with(visitor.context, submission, asked)
        )
    except PaddockError as error:
        hitch = visitor.may_read(error)
        return await run_in_threadpool(_page, visitor, submission, chat, hitch, draft=message)
    answered = asked.followed_by(chat.bot_name, reply.model_output)
    return await run_in_threadpool(_page, visitor, submission, answered, reply=reply)


@router.post("/thumbs")
def thumbs(submission: Own, visitor: Guest, form: Form) -> Response:
    chat, ledger = Conversation.parse_json(form.get("conversation", "")), visitor.context.ledger
    given = FeedbackRequest.parse(dict(chat) | {"thumbs_up": form.get("up")})
    ledger.feedback.add(submission.id, ledger.arena.pseudonym(visitor.member.uid, ""), given)
    return _page(visitor, submission, chat, thumb=given.thumbs_up)


def _page(
    visitor: Visitor,
    submission: Submission,
    chat: Conversation,
    hitch: PaddockError | None = None,
    **shown: object,
) -> Response:
    context: dict[str, object] = {
        "reply": None,
        "thumb": None,
        "draft": "",
        "typed": {},
        "passing": isinstance(hitch, Unavailable),
    }
    context |= {"submission": submission, "chat": chat, "characters": CHARACTERS, "hitch": hitch}
    return page(visitor, "playground", 200, **context | shown)
