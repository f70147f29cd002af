"""Routes for battles, votes and vote imports."""

from typing import Annotated

from fastapi import APIRouter, Depends, Query, Request

from domain.arena.battle import Ballot, Battle, BattleRequest, BlindBattle, DecidedBattle
from domain.arena.votes import Imported
from domain.submission.submission import Developer
from paddock.api.auth import ContextDep, CurrentDeveloper, require_admin
from paddock.api.disconnects import while_connected
from paddock.api.rate_limits import rate_limiter
from paddock.api.schemas import conversations
from paddock.api.uploads import FILE_BODY, UploadDep, process_upload
from services.arena.battles import Battles
from services.arena.vote_import import import_votes
from services.context import Context

router = APIRouter(tags=["battles"])


@router.post("/battles")
async def battle(
    body: conversations.BattleRequest, request: Request, caller: CurrentDeveloper
) -> BlindBattle:
    """Start a battle: get the next reply from two anonymous submissions, in random order."""
    return (await open_battle(request, body, caller)).blind


@router.post("/battles/{battle_id}/vote")
def vote(
    battle_id: str, ballot: Ballot, request: Request, context: ContextDep, caller: CurrentDeveloper
) -> DecidedBattle:
    """Vote on a battle, once. The response reveals which submission wrote each reply."""
    return cast_vote(request, context, battle_id, caller, ballot).decided


@router.post("/votes/import", dependencies=[Depends(require_admin)], openapi_extra=FILE_BODY)
async def import_file(
    file: UploadDep,
    context: ContextDep,
    cluster: Annotated[str | None, Query(description="The conversation id column.")] = None,
) -> Imported:
    """Import a file of votes: all of them, or none if it has an error. Admins only."""
    return await process_upload(context, import_votes, file, cluster)


async def open_battle(
    request: Request, body: BattleRequest, voter: Developer, address: str | None = None
) -> Battle:
    battles: Battles = request.app.state.battles
    return await while_connected(request, battles.open(body, voter, address))


def cast_vote(
    request: Request,
    context: Context,
    battle_id: str,
    voter: Developer,
    ballot: Ballot,
    address: str | None = None,
) -> Battle:
    """Record a vote. Only the first vote on a battle counts toward the rate limit."""
    battle = context.ledger.arena.battle(battle_id, voter.uid)
    if battle.label is None:
        rate_limiter(request).count_vote(battle.voter, address)
    return context.ledger.arena.vote(battle_id, voter.uid, ballot.vote, address)
