"""The arena: pick a character, chat, and vote between two blind replies. It needs no key."""

from fastapi import APIRouter, Response
from fastapi.concurrency import run_in_threadpool

from domain.arena.battle import Ballot, BattleRequest
from domain.chat.conversation import Conversation
from domain.errors import InvalidInput, PaddockError, Unavailable
from domain.submission.leaderboard import Filters
from domain.submission.lifecycle import Status
from paddock.api.rates import address_of
from paddock.api.routes.battles import cast, open_battle
from paddock.console.characters import CHARACTERS, Character, named
from paddock.console.pages import page, see
from paddock.console.visitor import Form, Guest, Visitor

router = APIRouter(prefix="/arena")


@router.get("")
def choose(visitor: Guest) -> Response:
    return _choice(visitor, {}, None)


@router.get("/with")
def back() -> Response:
    return see("/arena")


@router.get("/with/{slug}")
def meet(slug: str, visitor: Guest) -> Response:
    return _chat(visitor, named(slug).opening)


@router.post("/with")
def meet_own(visitor: Guest, form: Form) -> Response:
    try:
        return _chat(visitor, Character.parse({k: v.strip() for k, v in form.items()}).opening)
    except InvalidInput as error:
        return _choice(visitor, form, error)


@router.post("/battles")
async def say(visitor: Guest, form: Form) -> Response:
    """A hitch is shown in the chat, with the message still there to be sent again."""
    message, after = form.get("message", "").strip(), form.get("after")
    if after:
        read = visitor.context.ledger.arena.battle
        chat = (await run_in_threadpool(read, after, visitor.voter.uid)).answered
    else:
        chat = Conversation.parse_json(form.get("conversation", ""))
    try:
        if not message:
            raise InvalidInput("Write a message first.")
        request = BattleRequest.parse(
            {"message": message} | ({"after": after} if after else dict(chat))
        )
        battle = await open_battle(visitor.request, request, visitor.voter, _address(visitor))
    except PaddockError as error:
        return await run_in_threadpool(
            _chat, visitor, chat, after, message, visitor.may_read(error)
        )
    return see(f"/arena/battles/{battle.id}")


@router.get("/battles/{battle_id}")
def show(battle_id: str, visitor: Guest) -> Response:
    battle = visitor.context.ledger.arena.battle(battle_id, visitor.voter.uid)
    # The template gets no names before the vote, so that it cannot give one away.
    sides = (
        visitor.context.records.many([battle.a, battle.b], public=True) if battle.label else None
    )
    return _chat(
        visitor, battle.conversation, battle.id, battle=battle.blind, vote=battle.label, sides=sides
    )


@router.post("/battles/{battle_id}/vote")
def vote(battle_id: str, visitor: Guest, form: Form) -> Response:
    ballot = Ballot.parse(form)
    cast(visitor.request, visitor.context, battle_id, visitor.voter, ballot, _address(visitor))
    return see(f"/arena/battles/{battle_id}")


def _address(visitor: Visitor) -> str | None:
    return None if visitor.developer else address_of(visitor.request)


def _choice(visitor: Visitor, values: dict[str, str], problem: PaddockError | None) -> Response:
    rivals = visitor.context.ledger.leaderboards.count(Filters(status=Status.DEPLOYED))
    context = {"characters": CHARACTERS, "rivals": rivals, "values": values, "problem": problem}
    return page(visitor, "arena", 422 if problem else 200, **context)


def _chat(
    visitor: Visitor,
    chat: Conversation,
    after: str | None = None,
    draft: str = "",
    hitch: PaddockError | None = None,
    **shown: object,
) -> Response:
    context = {"battle": None, "vote": None, "passing": isinstance(hitch, Unavailable)} | shown
    return page(visitor, "battle", 200, chat=chat, after=after, draft=draft, hitch=hitch, **context)
