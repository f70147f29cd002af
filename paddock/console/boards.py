"""The leaderboard pages, and the list of the visitor's own submissions."""

from collections.abc import Iterable
from typing import Annotated

from fastapi import APIRouter, Query, Response

from domain.errors import InvalidInput
from domain.evaluation.judging import judge_board_name
from domain.submission.leaderboard import Filters
from domain.submission.record import Record
from domain.submission.variants import differences
from paddock.console import charts
from paddock.console.pages import page
from paddock.console.visitor import AllowedVisitor
from services.evaluation.judged_boards import judged_board

router = APIRouter()

ROWS = 50
MAX_IMPORTED_ROWS = 200  # models that appear only in imported votes
PageNumber = Annotated[int, Query(alias="page", ge=1, lt=2**20)]
_FILTER_NAMES = ("search", "developer_uid", "size", "status", "sort", "reverse")


@router.get("/")
def human_leaderboard(visitor: AllowedVisitor, number: PageNumber = 1) -> Response:
    boards = visitor.context.ledger.leaderboards
    query = visitor.request.query_params
    chosen = {name: query[name].strip() for name in _FILTER_NAMES if query.get(name)}
    window = {"limit": ROWS, "offset": (number - 1) * ROWS}
    error = None
    try:
        filters = Filters.parse(chosen | window)
    except InvalidInput as invalid:
        filters = Filters.parse(window)
        error = invalid
    rows = visitor.context.records.many(boards.ranking(filters), public=True)
    outside = boards.outside(MAX_IMPORTED_ROWS) if number == 1 and not filters.is_filtered else []
    ranks = {row.rank for row in rows if row.rank}
    ranks |= {standing.rank for standing in outside if standing.rank}
    intervals = [row.celo_interval for row in rows if row.celo_interval]
    intervals += [(standing.low, standing.high) for standing in outside]
    return page(
        visitor,
        "leaderboard",
        rows=rows,
        varying=differences(rows),
        outside=outside,
        outside_truncated=len(outside) == MAX_IMPORTED_ROWS,
        filters=filters,
        error=error,
        state=boards.state(),
        tied_ranks=boards.shared_ranks(ranks),
        scale=_axis_range(intervals),
        paging=(number, ROWS, boards.count(filters)),
        speed=_plot(rows, "peak_throughput", "Peak throughput, requests/s"),
        friendliness=_plot(rows, "comparable_score", "Family-friendly replies, %", 100),
    )


@router.get("/judged")
def judged_leaderboard(
    visitor: AllowedVisitor, judge: str = "", number: PageNumber = 1
) -> Response:
    context = visitor.context
    judges = context.ledger.judge_runs.judges()
    if not judges:
        return page(visitor, "judged", judges=[])
    board = judged_board(context, judge if judge in judges else judges[0])
    shown = board.standings[(number - 1) * ROWS : number * ROWS]
    ranks = {each.rank for each in shown if each.rank}
    submitted = context.ledger.submissions.names([each.name for each in shown])
    records = context.records.many(list(submitted), public=True)
    return page(
        visitor,
        "judged",
        judges=judges,
        board=board,
        shown=shown,
        records={record.submission_id: record for record in records},
        varying=differences(records),
        tied_ranks=context.ledger.leaderboards.shared_ranks(ranks, judge_board_name(board.judge)),
        scale=_axis_range((each.low, each.high) for each in shown),
        paging=(number, ROWS, len(board.standings)),
    )


@router.get("/mine")
def my_submissions(visitor: AllowedVisitor, number: PageNumber = 1) -> Response:
    developer = visitor.require_developer()
    boards = visitor.context.ledger.leaderboards
    owner = None if developer.admin else developer.uid
    filters = Filters(developer_uid=owner, sort="date", limit=ROWS, offset=(number - 1) * ROWS)
    rows = visitor.context.records.many(boards.ranking(filters))
    paging = (number, ROWS, boards.count(filters))
    return page(visitor, "mine", rows=rows, varying=differences(rows), paging=paging)


def _axis_range(intervals: Iterable[tuple[float, float]]) -> tuple[float, float]:
    ends = [end for interval in intervals for end in interval] or [0]
    return min(ends) - 1, max(ends) + 1


def _plot(rows: list[Record], field: str, label: str, factor: int = 1) -> str | None:
    """Plot rating against `field`, for the largest group only: groups are not comparable."""
    group = min((row.celo_group for row in rows if row.celo_group), default=None)
    points = []
    for row in rows:
        x = getattr(row, field)
        if x is None or row.celo_group != group:
            continue
        if row.celo_rating is None or row.celo_interval is None:
            continue
        low, high = row.celo_interval
        points.append(
            charts.Point(row.submission_id, row.model_name, factor * x, row.celo_rating, low, high)
        )
    return charts.rating_against(label, points) if points else None
