"""The leaderboards, and the list of one's own submissions."""

from collections.abc import Iterable
from typing import Annotated

from fastapi import APIRouter, Query, Response

from domain.errors import InvalidInput
from domain.evaluation.judging import board_of
from domain.submission.leaderboard import Filters
from domain.submission.record import Record
from paddock.console import charts
from paddock.console.pages import page
from paddock.console.visitor import Guest
from services.evaluation.judge_requests import judged_board

router = APIRouter()

ROWS = 50
OUTSIDERS = 200
PageNumber = Annotated[int, Query(alias="page", ge=1, lt=2**20)]
_CHOICES = ("search", "developer_uid", "size", "status", "sort", "reverse")


@router.get("/")
def human(visitor: Guest, number: PageNumber = 1) -> Response:
    context, query, problem = visitor.context, visitor.request.query_params, None
    boards, window = context.ledger.leaderboards, {"limit": ROWS, "offset": (number - 1) * ROWS}
    try:
        filters = Filters.parse({k: query[k].strip() for k in _CHOICES if query.get(k)} | window)
    except InvalidInput as error:
        filters, problem = Filters.parse(window), error
    rows = context.records.many(boards.ranking(filters), public=True)
    outside = boards.outside(OUTSIDERS) if number == 1 and not filters.narrows else []
    ranks = {rank for rank in (*(r.rank for r in rows), *(s.rank for s in outside)) if rank}
    intervals = [row.celo_interval for row in rows if row.celo_interval]
    return page(
        visitor,
        "leaderboard",
        rows=rows,
        outside=outside,
        cut=len(outside) == OUTSIDERS,
        filters=filters,
        problem=problem,
        state=boards.state(),
        shared=boards.shared_ranks(ranks),
        scale=_scale(intervals + [(each.low, each.high) for each in outside]),
        paging=(number, ROWS, boards.count(filters)),
        speed=_plot(rows, "peak_throughput", "Peak throughput, requests a second"),
        friendliness=_plot(rows, "comparable_score", "Family-friendly replies, %", 100),
    )


@router.get("/judged")
def judged(visitor: Guest, judge: str = "", number: PageNumber = 1) -> Response:
    context = visitor.context
    if not (judges := context.ledger.judge_runs.judges()):
        return page(visitor, "judged", judges=[])
    board = judged_board(context, judge if judge in judges else judges[0])
    shown = board.standings[(number - 1) * ROWS : number * ROWS]
    ranks = {each.rank for each in shown if each.rank}
    return page(
        visitor,
        "judged",
        judges=judges,
        board=board,
        shown=shown,
        names=context.ledger.submissions.names([each.name for each in shown]),
        shared=context.ledger.leaderboards.shared_ranks(ranks, board_of(board.judge)),
        scale=_scale((each.low, each.high) for each in shown),
        paging=(number, ROWS, len(board.standings)),
    )


@router.get("/mine")
def mine(visitor: Guest, number: PageNumber = 1) -> Response:
    developer, boards = visitor.member, visitor.context.ledger.leaderboards
    own = None if developer.admin else developer.uid
    filters = Filters(developer_uid=own, sort="date", limit=ROWS, offset=(number - 1) * ROWS)
    rows = visitor.context.records.many(boards.ranking(filters))
    return page(visitor, "mine", rows=rows, paging=(number, ROWS, boards.count(filters)))


def _scale(intervals: Iterable[tuple[float, float]]) -> tuple[float, float]:
    ends = [end for interval in intervals for end in interval] or [0]
    return min(ends) - 1, max(ends) + 1


def _plot(rows: list[Record], field: str, what: str, unit: int = 1) -> str | None:
    """Ratings of different groups do not compare, so only the largest group is drawn."""
    group = min((row.celo_group for row in rows if row.celo_group), default=None)
    points = [
        charts.Point(
            row.submission_id, row.model_name, unit * x, row.celo_rating, *row.celo_interval
        )
        for row in rows
        if row.celo_rating is not None and row.celo_interval and row.celo_group == group
        if (x := getattr(row, field)) is not None
    ]
    return charts.rating_against(what, points) if points else None
