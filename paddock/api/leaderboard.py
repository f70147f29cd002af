"""Routes for everyone with a key: the leaderboard."""

from typing import Annotated

from fastapi import APIRouter, Depends, Query

from domain.leaderboard import Filters, Leaderboard
from domain.record import Record
from domain.standing import PastStanding
from paddock.api.auth import Own, TheWorld, require_key
from paddock.api.records import record_of

router = APIRouter(tags=["leaderboard"], dependencies=[Depends(require_key)])


@router.get("/latest_leaderboard")
def latest_leaderboard(filters: Annotated[Filters, Query()], world: TheWorld) -> Leaderboard:
    """Best first, and then the unrated. Dates select by the time of submission."""
    boards = world.ledger.boards
    unfiltered = filters == Filters(limit=filters.limit)
    return Leaderboard(
        **dict(boards.state()),
        leaderboard_rows=tuple(record_of(world, name) for name in boards.ranking(filters)),
        outside=tuple(boards.outside()) if unfiltered else (),
    )


@router.get("/leaderboard")
def leaderboard(filters: Annotated[Filters, Query()], world: TheWorld) -> dict[str, Record]:
    """The same rows, by id."""
    return {name: record_of(world, name) for name in world.ledger.boards.ranking(filters)}


@router.get("/models/{submission_id}/ratings")
def rating_history(submission: Own, world: TheWorld) -> list[PastStanding]:
    """Its standing at each leaderboard run that found new battles of it, oldest first."""
    return world.ledger.boards.history(submission.id)
