"""A review's results and actions, for its owner. `voting.py` has the voters' pages."""

from typing import Annotated

from fastapi import APIRouter, Depends, Response
from fastapi.concurrency import run_in_threadpool

from domain.review.link import address_warning
from domain.review.review import MAX_VOTES_PER_PAIR, Review, ReviewRequest
from paddock.api.routes import preferences
from paddock.console.pages import download_or, page, redirect
from paddock.console.visitor import AllowedVisitor, FormFields
from services.evaluation import reviews

router = APIRouter(prefix="/compare/reviews/{review_id}")


def _owned_review(review_id: str, visitor: AllowedVisitor) -> Review:
    return reviews.owned_review(visitor.context, review_id, visitor.require_developer())


OwnedReview = Annotated[Review, Depends(_owned_review)]


@router.get("")
def show(review: OwnedReview, visitor: AllowedVisitor) -> Response:
    return page(
        visitor,
        "review",
        results=reviews.results(visitor.context, review),
        warning=address_warning(visitor.origin),
        max_votes=MAX_VOTES_PER_PAIR,
    )


@router.get("/preferences")
async def download(
    review: OwnedReview, visitor: AllowedVisitor, format: preferences.Format = "jsonl"
) -> Response:
    file = await run_in_threadpool(preferences.of_review, review, visitor.context, format)
    reason = "Nobody has preferred a reply in this review yet. Ties are not exported."
    return await download_or(visitor, file, reason, back=f"/compare/reviews/{review.id}")


@router.post("/close")
def close(review: OwnedReview, visitor: AllowedVisitor) -> Response:
    return redirect_to(reviews.close(visitor.context, review))


@router.post("/reopen")
def reopen(review: OwnedReview, visitor: AllowedVisitor) -> Response:
    return redirect_to(reviews.reopen(visitor.context, review))


@router.post("/target")
def set_target(review: OwnedReview, visitor: AllowedVisitor, form: FormFields) -> Response:
    return redirect_to(reviews.adjust(visitor.context, review.id, ReviewRequest.parse(form)))


def redirect_to(review: Review) -> Response:
    return redirect(router.prefix.format(review_id=review.id))
