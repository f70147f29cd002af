"""The visitor's comparisons: the list, the form that starts one, and its progress and report."""

from typing import Annotated

from fastapi import APIRouter, Depends, Response
from fastapi.concurrency import run_in_threadpool

from domain.errors import Conflict
from domain.evaluation.judging import (
    Judging,
    shown_as,
)
from domain.review.review import ReviewRequest
from domain.submission.submission import Outcome
from domain.submission.variants import distinct_names
from paddock.api.routes import preferences
from paddock.api.routes.judgings import owned_judging
from paddock.api.uploads import FORM_WITH_FILE
from paddock.console.boards import ROWS
from paddock.console.forms import comparison
from paddock.console.forms.queries import PageNumber
from paddock.console.forms.refusals import kept_by
from paddock.console.pages import download_or, page
from paddock.console.reviews import redirect_to
from paddock.console.visitor import AllowedVisitor, FormFields
from paddock.report import report_body
from services.context import Context
from services.evaluation import reviews
from services.evaluation.comparisons import load_comparison

router = APIRouter(prefix="/compare")

MAX_REVIEWS_LISTED = 10


def _owned_comparison(judging_id: str, visitor: AllowedVisitor) -> Judging:
    judging = owned_judging(judging_id, visitor.context, visitor.require_developer())
    if len(judging.submissions) != 2:
        raise Conflict("That judge run has more than two contestants, and so no report.")
    return judging


OwnedComparison = Annotated[Judging, Depends(_owned_comparison)]


@router.get("")
def my_comparisons(visitor: AllowedVisitor, number: PageNumber) -> Response:
    developer = visitor.require_developer()
    ledger = visitor.context.ledger
    # One more than a page, to learn whether there is a next one.
    found = ledger.judge_runs.recent(developer, ROWS + 1, (number - 1) * ROWS)
    judgings = found[:ROWS]
    return page(
        visitor,
        "comparisons",
        judgings=judgings,
        names=_names(visitor.context, judgings),
        reviews=ledger.reviews.recent(developer, MAX_REVIEWS_LISTED) if number == 1 else [],
        number=number,
        has_next=len(found) > ROWS,
    )


@router.get("/new")
def form_page(visitor: AllowedVisitor, a: str = "", b: str = "") -> Response:
    visitor.require_developer()
    return comparison.show(visitor, {"a": a, "b": b})


@router.post("/new", openapi_extra=FORM_WITH_FILE, dependencies=[kept_by(comparison.show)])
async def start(visitor: AllowedVisitor, form: FormFields) -> Response:
    visitor.require_developer()
    return await comparison.send(visitor, form)


@router.get("/{judging_id}")
def show(judging: OwnedComparison, visitor: AllowedVisitor) -> Response:
    is_done = judging.outcome is Outcome.COMPLETED
    return page(
        visitor,
        "comparison_page",
        judging=judging,
        names=_names(visitor.context, [judging]),
        report=report_body(load_comparison(visitor.context, judging)) if is_done else None,
        again=dict(zip("ab", map(shown_as, judging.submissions), strict=True)),
    )


@router.get("/{judging_id}/preferences")
async def download(
    judging: OwnedComparison, visitor: AllowedVisitor, format: preferences.Format = "jsonl"
) -> Response:
    file = await run_in_threadpool(preferences.of_judging, judging, visitor.context, format)
    reason = "The judge preferred neither reply in any pair. Ties are not exported."
    return await download_or(visitor, file, reason, back=f"/compare/{judging.id}")


@router.post("/{judging_id}/review")
def open_review(judging: OwnedComparison, visitor: AllowedVisitor) -> Response:
    return redirect_to(reviews.open_review(visitor.context, judging, ReviewRequest()))


def _names(context: Context, judgings: list[Judging]) -> dict[str, str]:
    contestants = {name: shown_as(name) for each in judgings for name in each.submissions}
    return contestants | distinct_names(context.ledger.submissions.names(list(contestants)))
