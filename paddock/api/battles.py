"""Routes for voters: battles, and files of votes."""

from typing import Annotated

from fastapi import APIRouter, Depends, Query, Request

from domain.battle import Ballot, Battle, BattleRequest, BlindBattle, DecidedBattle
from domain.submission import Developer
from domain.votes import Imported
from flows.battles import Battles
from flows.vote_import import import_votes
from flows.world import World
from paddock.api.auth import Caller, TheWorld, require_admin
from paddock.api.disconnects import while_connected
from paddock.api.rates import rates_of
from paddock.api.uploads import FILE_BODY, Upload, process

router = APIRouter(tags=["battles"])


@router.post("/battles")
async def battle(body: BattleRequest, request: Request, caller: Caller) -> BlindBattle:
    """The conversation's next reply from two submissions, unnamed and in random order."""
    return (await open_battle(request, body, caller)).blind


@router.post("/battles/{battle_id}/vote")
def vote(
    battle_id: str, ballot: Ballot, request: Request, world: TheWorld, caller: Caller
) -> DecidedBattle:
    """Cast the battle's one vote, and see who was who."""
    return cast(request, world, battle_id, caller, ballot).decided


@router.post("/votes/import", dependencies=[Depends(require_admin)], openapi_extra=FILE_BODY)
async def import_file(
    file: Upload,
    world: TheWorld,
    cluster: Annotated[str | None, Query(description="The column of the conversation.")] = None,
) -> Imported:
    return await process(world, import_votes, file, cluster)


async def open_battle(
    request: Request, body: BattleRequest, voter: Developer, address: str | None = None
) -> Battle:
    battles: Battles = request.app.state.battles
    return await while_connected(request, battles.open(body, voter, address))


def cast(
    request: Request,
    world: World,
    battle_id: str,
    voter: Developer,
    ballot: Ballot,
    address: str | None = None,
) -> Battle:
    """Within the voter's rate. A vote that is sent again costs nothing."""
    battle = world.ledger.arena.battle(battle_id, voter.uid)
    if battle.label is None:
        rates_of(request).vote(battle.voter, address)
    return world.ledger.arena.vote(battle_id, voter.uid, ballot.vote)
