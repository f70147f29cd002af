"""Arena pages: pick a character, chat, and vote between two anonymous replies."""

from fastapi import APIRouter, Response
from fastapi.concurrency import run_in_threadpool

from domain.arena.battle import Ballot, BattleRequest
from domain.chat.conversation import Conversation
from domain.errors import InvalidInput, PaddockError, Unavailable
from domain.submission.leaderboard import Filters
from domain.submission.lifecycle import Status
from paddock.api.routes.battles import cast_vote, open_battle
from paddock.api.uploads import FORM_WITH_FILE
from paddock.console.characters import CHARACTERS, Character, character_by_slug, uploaded_chat
from paddock.console.pages import page, redirect
from paddock.console.visitor import AllowedVisitor, FormFields, Visitor

router = APIRouter(prefix="/arena")


@router.get("")
@router.get("/card")
def choose_character(visitor: AllowedVisitor) -> Response:
    return _characters_page(visitor, {}, None)


@router.get("/with")
def redirect_to_arena() -> Response:
    return redirect("/arena")


@router.get("/with/{slug}")
def start_chat(slug: str, visitor: AllowedVisitor) -> Response:
    return _chat_page(visitor, character_by_slug(slug).opening)


@router.post("/with")
def start_custom_chat(visitor: AllowedVisitor, form: FormFields) -> Response:
    try:
        return _chat_page(visitor, Character.from_form(form).opening)
    except InvalidInput as error:
        return _characters_page(visitor, form, error)


@router.post("/card", openapi_extra=FORM_WITH_FILE)
def start_chat_from_file(visitor: AllowedVisitor) -> Response:
    try:
        chat, draft, warnings = uploaded_chat(visitor)
    except InvalidInput as error:
        return _characters_page(visitor, {}, None, card_error=error)
    return _chat_page(visitor, chat, draft=draft, warnings=warnings)


@router.post("/battles")
async def send_message(visitor: AllowedVisitor, form: FormFields) -> Response:
    """Start a battle. An error is shown in the chat, and the message is kept for a retry."""
    message = form.get("message", "").strip()
    after = form.get("after")  # the id of the previous battle in this chat
    if after:
        arena = visitor.context.ledger.arena
        previous = await run_in_threadpool(arena.battle, after, visitor.voter.uid)
        chat = previous.answered
    else:
        chat = Conversation.parse_json(form.get("conversation", ""))
    try:
        if not message:
            raise InvalidInput("Write a message first.")
        history = {"after": after} if after else dict(chat)
        body = BattleRequest.parse({"message": message} | history)
        address = visitor.anonymous_address
        battle = await open_battle(visitor.request, body, visitor.voter, address)
    except PaddockError as error:
        shown = visitor.redact(error)
        return await run_in_threadpool(_chat_page, visitor, chat, after, message, shown)
    return redirect(f"/arena/battles/{battle.id}")


@router.get("/battles/{battle_id}")
def show_battle(battle_id: str, visitor: AllowedVisitor) -> Response:
    battle = visitor.context.ledger.arena.battle(battle_id, visitor.voter.uid)
    # The template gets no names before the vote, so it cannot leak them.
    shown: dict[str, object] = {"battle": battle.blind}
    if battle.label:
        shown |= {
            "vote": battle.label,
            "sides": visitor.context.records.many([battle.a, battle.b], public=True),
            "truncated": [battle.truncated_a, battle.truncated_b],
        }
    return _chat_page(visitor, battle.conversation, battle.id, draft="", error=None, **shown)


@router.post("/battles/{battle_id}/vote")
def vote(battle_id: str, visitor: AllowedVisitor, form: FormFields) -> Response:
    ballot = Ballot.parse(form)
    address = visitor.anonymous_address
    cast_vote(visitor.request, visitor.context, battle_id, visitor.voter, ballot, address)
    return redirect(f"/arena/battles/{battle_id}")


def _characters_page(
    visitor: Visitor,
    values: dict[str, str],
    error: PaddockError | None,
    card_error: PaddockError | None = None,
) -> Response:
    return page(
        visitor,
        "arena",
        422 if error or card_error else 200,
        characters=CHARACTERS,
        deployed_count=visitor.context.ledger.leaderboards.count(Filters(status=Status.DEPLOYED)),
        values=values,
        error=error,
        card_error=card_error,
    )


def _chat_page(
    visitor: Visitor,
    chat: Conversation,
    after: str | None = None,
    draft: str = "",
    error: PaddockError | None = None,
    **extra: object,
) -> Response:
    variables = {
        "chat": chat,
        "after": after,
        "draft": draft,
        "error": error,
        "transient": isinstance(error, Unavailable),
        "battle": None,
        "vote": None,
        "warnings": (),
    }
    return page(visitor, "battle", 200, **variables | extra)
