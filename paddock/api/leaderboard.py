"""Routes for everyone: the leaderboard."""

from typing import Annotated, Literal

from fastapi import APIRouter, Query

from domain.leaderboard import Filters, Leaderboard
from domain.record import ClientRecord
from domain.standing import PastStanding
from domain.submission import Developer
from domain.values import Value
from flows.world import World
from paddock.api.auth import Own, Reader, TheWorld
from paddock.api.paging import LongPage

router = APIRouter(tags=["leaderboard"])

Chosen = Annotated[Filters, Query()]


class Competition(Value):
    id: str = "Paddock arena"
    type: Literal["default"] = "default"


@router.get("/latest_leaderboard")
def latest_leaderboard(filters: Chosen, world: TheWorld, reader: Reader) -> Leaderboard:
    """Best first, and then the unrated. Dates select by the time of submission."""
    boards = world.ledger.boards
    return Leaderboard(
        **dict(boards.state()),
        leaderboard_rows=tuple(_rows(world, filters, reader)),
        outside=() if filters.narrows or filters.offset else tuple(boards.outside()),
    )


@router.get("/leaderboard")
def leaderboard(filters: Chosen, world: TheWorld, reader: Reader) -> dict[str, ClientRecord]:
    """The same rows, by id."""
    return {row.submission_id: row for row in _rows(world, filters, reader)}


@router.get("/leaderboards")
def leaderboards(filters: Chosen, world: TheWorld, reader: Reader) -> list[Leaderboard]:
    """For Chaiverse clients: a list of the latest one."""
    return [latest_leaderboard(filters, world, reader)]


@router.get("/competitions")
def competitions() -> list[Competition]:
    """For Chaiverse clients: there is one, and it never ends."""
    return [Competition()]


@router.get("/models/{submission_id}/ratings")
def rating_history(submission: Own, world: TheWorld, page: LongPage) -> list[PastStanding]:
    """Its standing at each leaderboard run that found new battles of it, oldest first."""
    return page.of(world.ledger.boards.history(submission.id))


def _rows(world: World, filters: Filters, reader: Developer | None) -> list[ClientRecord]:
    records = world.records.many(world.ledger.boards.ranking(filters), public=True, reader=reader)
    return [ClientRecord(**dict(record)) for record in records]
