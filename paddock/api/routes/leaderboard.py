"""Routes for everyone: the leaderboard."""

from typing import Annotated, Literal

from fastapi import APIRouter, Query

from domain.arena.standing import PastStanding
from domain.submission.leaderboard import Filters, Leaderboard
from domain.submission.record import ClientRecord
from domain.submission.submission import Developer
from domain.values import Value
from paddock.api.auth import Own, Reader, TheContext
from paddock.api.paging import LongPage
from services.context import Context

router = APIRouter(tags=["leaderboard"])

Chosen = Annotated[Filters, Query()]


class Competition(Value):
    id: str = "Paddock arena"
    type: Literal["default"] = "default"


@router.get("/latest_leaderboard")
def latest_leaderboard(filters: Chosen, context: TheContext, reader: Reader) -> Leaderboard:
    """Best first, and then the unrated. Dates select by the time of submission."""
    boards = context.ledger.leaderboards
    return Leaderboard(
        **dict(boards.state()),
        leaderboard_rows=tuple(_rows(context, filters, reader)),
        outside=() if filters.narrows or filters.offset else tuple(boards.outside()),
    )


@router.get("/leaderboard")
def leaderboard(filters: Chosen, context: TheContext, reader: Reader) -> dict[str, ClientRecord]:
    """The same rows, by id."""
    return {row.submission_id: row for row in _rows(context, filters, reader)}


@router.get("/leaderboards")
def leaderboards(filters: Chosen, context: TheContext, reader: Reader) -> list[Leaderboard]:
    """For Chaiverse clients: a list of the latest one."""
    return [latest_leaderboard(filters, context, reader)]


@router.get("/competitions")
def competitions() -> list[Competition]:
    """For Chaiverse clients: there is one, and it never ends."""
    return [Competition()]


@router.get("/models/{submission_id}/ratings")
def rating_history(submission: Own, context: TheContext, page: LongPage) -> list[PastStanding]:
    """Its standing at each leaderboard run that found new battles of it, oldest first."""
    return page.of(context.ledger.leaderboards.history(submission.id))


def _rows(context: Context, filters: Filters, reader: Developer | None) -> list[ClientRecord]:
    records = context.records.many(
        context.ledger.leaderboards.ranking(filters), public=True, reader=reader
    )
    return [ClientRecord(**dict(record)) for record in records]
