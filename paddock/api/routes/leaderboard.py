"""Leaderboard routes. On a public platform, the leaderboard itself needs no key."""

from typing import Annotated, Literal

from fastapi import APIRouter, Query

from domain.arena.standing import PastStanding
from domain.submission.leaderboard import LENGTH_BOARD, Filters, Leaderboard
from domain.submission.record import ClientRecord
from domain.submission.submission import Developer
from domain.values import Value
from paddock.api.auth import ContextDep, OptionalDeveloper, OwnedSubmission
from paddock.api.paging import LargePageDep
from services.context import Context

router = APIRouter(tags=["leaderboard"])

FiltersQuery = Annotated[Filters, Query()]


class Competition(Value):
    id: str = "Paddock arena"
    type: Literal["default"] = "default"


@router.get("/latest_leaderboard")
def latest_leaderboard(
    filters: FiltersQuery, context: ContextDep, caller: OptionalDeveloper
) -> Leaderboard:
    """Get the leaderboard: best first, unrated last. The dates filter by submission time."""
    boards = context.ledger.leaderboards
    outside = () if filters.offset else tuple(boards.outside(filters))
    controlled = boards.standings(None, LENGTH_BOARD) if outside else {}
    return Leaderboard(
        **boards.state().model_dump(exclude={"length_effect"}),
        length_effect=boards.state(LENGTH_BOARD).length_effect,
        leaderboard_rows=tuple(_rows(context, filters, caller)),
        outside=outside,
        outside_length_controlled=tuple(
            controlled[each.name] for each in outside if each.name in controlled
        ),
    )


@router.get("/leaderboard")
def leaderboard(
    filters: FiltersQuery, context: ContextDep, caller: OptionalDeveloper
) -> dict[str, ClientRecord]:
    """Get the leaderboard's rows, keyed by submission id."""
    return {row.submission_id: row for row in _rows(context, filters, caller)}


@router.get("/leaderboards")
def leaderboards(
    filters: FiltersQuery, context: ContextDep, caller: OptionalDeveloper
) -> list[Leaderboard]:
    """For Chaiverse clients: a list that contains only the latest leaderboard."""
    return [latest_leaderboard(filters, context, caller)]


@router.get("/competitions")
def competitions() -> list[Competition]:
    """For Chaiverse clients: a list with one permanent competition."""
    return [Competition()]


@router.get("/models/{submission_id}/ratings")
def rating_history(
    submission: OwnedSubmission, context: ContextDep, page: LargePageDep
) -> list[PastStanding]:
    """List a submission's rating at each leaderboard update with new battles, oldest first."""
    return page.slice(context.ledger.leaderboards.history(submission.id))


def _rows(context: Context, filters: Filters, caller: Developer | None) -> list[ClientRecord]:
    ranking = context.ledger.leaderboards.ranking(filters)
    records = context.records.many(ranking, public=True, reader=caller)
    return [ClientRecord(**dict(record)) for record in records]
