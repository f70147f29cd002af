"""The board of kept replies, and how to connect a client."""

from collections import Counter

from fastapi import APIRouter, Response

from domain.arena.keeps.board import GROUPS_NOTE, MAX_POSITION
from domain.submission.variants import differences
from paddock.console.boards import ROWS, Paging
from paddock.console.forms.queries import PageNumber
from paddock.console.pages import page
from paddock.console.visitor import AllowedVisitor

router = APIRouter()


@router.get("/kept")
def keep_rates(visitor: AllowedVisitor, number: PageNumber) -> Response:
    board = visitor.context.ledger.keeps.board()
    paging = Paging.of(visitor, number, len(board.rows))
    shown = board.rows[paging.offset : paging.offset + ROWS]
    records = visitor.context.records.many([row.submission_id for row in shown], public=True)
    places = Counter((row.group, row.rank) for row in board.rows)
    percentages = [100 * end for row in shown for end in row.interval] or [0]
    return page(
        visitor,
        "kept",
        board=board,
        rows=list(zip(shown, records, strict=True)),
        varying=differences(records),
        tied_ranks={place for place, count in places.items() if count > 1},
        scale=(min(percentages) - 1, max(percentages) + 1),
        paging=paging,
        groups_note=GROUPS_NOTE,
        max_position=MAX_POSITION,
    )
