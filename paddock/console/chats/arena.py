"""Arena pages: pick a character, chat, and vote between two anonymous replies."""

from fastapi import APIRouter, Response

from domain.arena.battle import Ballot, Battle
from domain.arena.console_chat import Chat
from domain.errors import Conflict, NotFound, Overloaded
from domain.submission.leaderboard import Filters
from domain.submission.lifecycle import Status
from domain.submission.submission import Developer
from paddock.api.rate_limits import RateLimited
from paddock.api.routes.battles import cast_vote
from paddock.api.uploads import FORM_WITH_FILE
from paddock.console.characters import CHARACTERS, character_by_slug
from paddock.console.chats import actions
from paddock.console.chats.answering import answer_after
from paddock.console.chats.rendering import refuse, render
from paddock.console.pages import redirect
from paddock.console.visitor import AllowedVisitor, FormFields, Visitor

router = APIRouter(prefix="/arena")


@router.get("")
@router.get("/card")
def choose_character(visitor: AllowedVisitor) -> Response:
    return _lobby(visitor)


@router.get("/with")
def redirect_to_arena() -> Response:
    return redirect("/arena")


@router.get("/with/{slug}")
def greet(slug: str, visitor: AllowedVisitor) -> Response:
    """The chat is stored with its first message."""
    try:
        chat = actions.new_chat(character_by_slug(slug).opening, None)
    except NotFound as error:
        return _lobby(visitor, error)
    return _chat_page(visitor, chat, None, url=f"/arena/with/{slug}")


@router.post("/with")
def start_with_character(visitor: AllowedVisitor, form: FormFields) -> Response:
    return actions.start_with_character(visitor, form, None)


@router.post("/card", openapi_extra=FORM_WITH_FILE)
def start_with_file(visitor: AllowedVisitor, form: FormFields) -> Response:
    return actions.start_with_file(visitor, form, None)


@router.get("/chats/{chat_id}")
def show_chat(chat_id: str, visitor: AllowedVisitor) -> Response:
    try:
        chat = actions.own_chat(visitor, chat_id)
    except NotFound as error:
        return _lobby(visitor, error)
    if chat.submission_id:
        return redirect(actions.url_of(chat))
    battle = actions.battle_of(visitor, chat)
    if chat.battle and battle is None:
        chat = _replace_expired_battle(visitor, chat)
        return answer_after(redirect(actions.url_of(chat)), visitor, chat)
    return answer_after(_chat_page(visitor, chat, battle, actions.url_of(chat)), visitor, chat)


@router.post("/battles")
def send_message(visitor: AllowedVisitor, form: FormFields) -> Response:
    if after := form.get("after"):
        return actions.send(visitor, _chat_from_battle(visitor, after), form)
    return actions.send(visitor, actions.posted_chat(visitor, form, None), form)


@router.get("/battles/{battle_id}")
def show_battle(battle_id: str, visitor: AllowedVisitor) -> Response:
    try:
        return redirect(actions.url_of(_chat_from_battle(visitor, battle_id)))
    except NotFound:
        return _lobby(visitor, NotFound("Those replies have expired, or they are not yours."))


@router.post("/battles/{battle_id}/vote")
def vote(battle_id: str, visitor: AllowedVisitor, form: FormFields) -> Response:
    chat_id = actions.Position.of(form).chat
    chat = actions.own_chat(visitor, chat_id) if chat_id else _chat_from_battle(visitor, battle_id)
    ballot = Ballot.parse({"vote": form.get("vote")})
    try:
        _vote(visitor, chat, battle_id, ballot)
    except (Conflict, Overloaded) as error:
        return refuse(visitor, actions.url_of(chat), "vote", error)
    return redirect(actions.url_of(chat))


def _vote(visitor: Visitor, chat: Chat, battle_id: str, ballot: Ballot) -> None:
    """Cast the vote, or say in a voter's words why it does not count."""
    if chat.battle is None or chat.battle.id != battle_id:
        raise Conflict("This chat has moved on in another tab, so that vote was not counted.")
    opener = Developer(uid=chat.battle.opener)
    address = visitor.anonymous_address
    try:
        cast_vote(visitor.request, visitor.context, battle_id, opener, ballot, address)
    except Conflict:
        raise Conflict("You have already voted on these replies, and that vote stands.") from None
    except NotFound:
        _replace_expired_battle(visitor, chat)
        raise Conflict("Those replies had expired, so your message gets two new ones.") from None
    except RateLimited as error:
        remedy = f"Vote again in {error.retry_after} seconds."
        raise Overloaded("You are voting faster than this arena allows.", remedy) from None


def _replace_expired_battle(visitor: Visitor, chat: Chat) -> Chat:
    return visitor.context.ledger.chats.change(
        chat.id, lambda stored: stored.asked_again() if stored.turn == chat.turn else stored
    )


def _chat_from_battle(visitor: Visitor, battle_id: str) -> Chat:
    """A battle's own URL leads to a chat that goes on from it, and that takes its id."""
    ledger = visitor.context.ledger
    try:
        return actions.own_chat(visitor, battle_id)
    except NotFound:
        battle = ledger.arena.battle(battle_id, visitor.voter.uid)
    chat = Chat(id=battle.id, conversation=battle.conversation).with_battle(battle)
    return ledger.chats.start(chat, visitor.voter.uid)


def _lobby(visitor: Visitor, missing: NotFound | None = None) -> Response:
    ledger = visitor.context.ledger
    return render(
        visitor,
        "arena",
        missing,
        characters=CHARACTERS,
        chats=ledger.chats.of(visitor.voter.uid, None),
        deployed_count=ledger.leaderboards.count(Filters(status=Status.DEPLOYED)),
    )


def _chat_page(visitor: Visitor, chat: Chat, battle: Battle | None, url: str) -> Response:
    # The template gets no names before the vote, so it cannot leak them.
    shown: dict[str, object] = {"battle": battle and battle.blind, "vote": battle and battle.label}
    if battle and battle.label:
        shown |= {
            "sides": visitor.context.records.many([battle.a, battle.b], public=True),
            "truncated": [battle.truncated_a, battle.truncated_b],
        }
    is_stored = url == actions.url_of(chat)
    return render(visitor, "battle", None, chat=chat, chat_url=url, is_stored=is_stored, **shown)
