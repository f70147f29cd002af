"""Routes for voters: battles, and files of votes."""

from typing import Annotated

from fastapi import APIRouter, Depends, Query, Request

from domain.arena.battle import Ballot, Battle, BattleRequest, BlindBattle, DecidedBattle
from domain.arena.votes import Imported
from domain.submission.submission import Developer
from paddock.api.auth import Caller, TheContext, require_admin
from paddock.api.disconnects import while_connected
from paddock.api.rates import rates_of
from paddock.api.uploads import FILE_BODY, Upload, process
from services.arena.battles import Battles
from services.arena.vote_import import import_votes
from services.context import Context

router = APIRouter(tags=["battles"])


@router.post("/battles")
async def battle(body: BattleRequest, request: Request, caller: Caller) -> BlindBattle:
    """The conversation's next reply from two submissions, unnamed and in random order."""
    return (await open_battle(request, body, caller)).blind


@router.post("/battles/{battle_id}/vote")
def vote(
    battle_id: str, ballot: Ballot, request: Request, context: TheContext, caller: Caller
) -> DecidedBattle:
    """Cast the battle's one vote, and see who was who."""
    return cast(request, context, battle_id, caller, ballot).decided


@router.post("/votes/import", dependencies=[Depends(require_admin)], openapi_extra=FILE_BODY)
async def import_file(
    file: Upload,
    context: TheContext,
    cluster: Annotated[str | None, Query(description="The column of the conversation.")] = None,
) -> Imported:
    return await process(context, import_votes, file, cluster)


async def open_battle(
    request: Request, body: BattleRequest, voter: Developer, address: str | None = None
) -> Battle:
    battles: Battles = request.app.state.battles
    return await while_connected(request, battles.open(body, voter, address))


def cast(
    request: Request,
    context: Context,
    battle_id: str,
    voter: Developer,
    ballot: Ballot,
    address: str | None = None,
) -> Battle:
    """Within the voter's rate. A vote that is sent again costs nothing."""
    battle = context.ledger.arena.battle(battle_id, voter.uid)
    if battle.label is None:
        rates_of(request).vote(battle.voter, address)
    return context.ledger.arena.vote(battle_id, voter.uid, ballot.vote)
