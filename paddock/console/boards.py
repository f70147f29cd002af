"""The leaderboard pages, and the list of the visitor's own submissions."""

import math
from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from fastapi import APIRouter, Response

from domain.arena.standing import Standing
from domain.evaluation.judging import judge_board_name
from domain.submission.leaderboard import LENGTH_BOARD, Filters
from domain.submission.record import Record
from domain.submission.variants import differences, versioned
from paddock.console import charts
from paddock.console.forms.queries import ChosenFilters, PageNumber, notices, quoted
from paddock.console.pages import page
from paddock.console.visitor import AllowedVisitor, Visitor
from services.evaluation.judged_boards import judged_board

router = APIRouter()

ROWS = 50


class Paging(NamedTuple):
    number: int
    size: int
    total: int

    @classmethod
    def of(cls, visitor: Visitor, number: int, total: int) -> "Paging":
        last = max(1, math.ceil(total / ROWS))
        if number > last:
            notices(visitor.request).append(f"There is no page {number:,}. This is the last one.")
        return cls(min(number, last), ROWS, total)

    @property
    def offset(self) -> int:
        return (self.number - 1) * self.size

    def apply(self, filters: Filters) -> Filters:
        return filters.model_copy(update={"limit": self.size, "offset": self.offset})


@router.get("/")
def human_leaderboard(
    visitor: AllowedVisitor, filters: ChosenFilters, number: PageNumber
) -> Response:
    boards = visitor.context.ledger.leaderboards
    if typed := filters.developer_uid:
        filters = filters.model_copy(update={"developer_uid": boards.developer(typed)})
    paging = Paging.of(visitor, number, boards.count(filters, with_outside=True))
    names = boards.ranking(paging.apply(filters), with_outside=True)
    standings = boards.standings(names)
    records = _public_records(visitor, names)
    length_state = boards.state(LENGTH_BOARD)
    return page(
        visitor,
        "leaderboard",
        names=names,
        standings=standings,
        controlled=boards.standings(names, LENGTH_BOARD),
        effect=length_state.length_effect,
        length_groups=length_state.groups,
        records=records,
        varying=differences(records.values()),
        filters=filters,
        state=boards.state(),
        tied_ranks=boards.shared_ranks(_ranks(standings.values())),
        scale=_axis_range(standings.values()),
        paging=paging,
        speed=_plot(records, "peak_throughput", "Peak throughput, requests/s"),
        friendliness=_plot(records, "comparable_score", "Family-friendly replies, %", 100),
    )


@router.get("/judged")
def judged_leaderboard(visitor: AllowedVisitor, number: PageNumber, judge: str = "") -> Response:
    ledger = visitor.context.ledger
    judges = ledger.judge_runs.judges()
    if not judges:
        return page(visitor, "judged", judges=[])
    if judge and judge not in judges:
        asked = quoted(visitor.request, "judge")
        notices(visitor.request).append(f"The judge {asked} has no board. This is {judges[0]}'s.")
    board = judged_board(visitor.context, judge if judge in judges else judges[0])
    paging = Paging.of(visitor, number, len(board.standings))
    shown = board.standings[paging.offset : paging.offset + ROWS]
    records = _public_records(visitor, [each.name for each in shown])
    return page(
        visitor,
        "judged",
        judges=judges,
        board=board,
        shown=shown,
        records=records,
        varying=differences(records.values()),
        tied_ranks=ledger.leaderboards.shared_ranks(_ranks(shown), judge_board_name(board.judge)),
        scale=_axis_range(shown),
        paging=paging,
    )


@router.get("/mine")
def my_submissions(visitor: AllowedVisitor, number: PageNumber) -> Response:
    developer = visitor.require_developer()
    boards = visitor.context.ledger.leaderboards
    filters = Filters(developer_uid=None if developer.admin else developer.uid, sort="date")
    paging = Paging.of(visitor, number, boards.count(filters))
    rows = visitor.context.records.many(boards.ranking(paging.apply(filters)))
    return page(visitor, "mine", rows=rows, varying=differences(rows), paging=paging)


def _public_records(visitor: Visitor, names: list[str]) -> dict[str, Record]:
    """For those of the names that are submissions."""
    submitted = visitor.context.ledger.submissions.names(names)
    ids = [name for name in names if name in submitted]
    return dict(zip(ids, visitor.context.records.many(ids, public=True), strict=True))


def _ranks(standings: Iterable[Standing]) -> set[int]:
    return {each.rank for each in standings if each.rank}


def _axis_range(standings: Iterable[Standing]) -> tuple[float, float]:
    ends = [end for each in standings for end in (each.low, each.high)] or [0]
    return min(ends) - 1, max(ends) + 1


def _plot(records: dict[str, Record], field: str, label: str, factor: int = 1) -> str | None:
    """Plot rating against `field`, for the largest group only: groups are not comparable."""
    group = min((row.celo_group for row in records.values() if row.celo_group), default=None)
    uses = Counter(row.model_name for row in records.values())
    points = []
    for row in records.values():
        x = getattr(row, field)
        if x is None or row.celo_group != group:
            continue
        if row.celo_rating is None or row.celo_interval is None:
            continue
        low, high = row.celo_interval
        name = row.model_name
        if uses[name] > 1:
            name = versioned(name, row.submission_id)
        points.append(charts.Point(row.submission_id, name, factor * x, row.celo_rating, low, high))
    return charts.rating_against(label, points) if points else None
