"""Routes for blind reviews, in which people vote on the replies of a comparison."""

from typing import Annotated

from fastapi import APIRouter, Depends

from domain.review.results import Results
from domain.review.review import Review, ReviewRequest
from paddock.api.auth import ContextDep, CurrentDeveloper
from paddock.api.paging import LargePageDep
from paddock.api.routes.judgings import OwnedJudging
from services.evaluation import reviews

router = APIRouter(tags=["reviews"])


def _owned_review(review_id: str, context: ContextDep, caller: CurrentDeveloper) -> Review:
    return reviews.owned_review(context, review_id, caller)


OwnedReview = Annotated[Review, Depends(_owned_review)]


@router.post("/comparisons/{judging_id}/review")
def open_review(
    judging: OwnedJudging, context: ContextDep, body: ReviewRequest | None = None
) -> Results:
    """Open a blind review of a completed comparison, or get the one that its replies have."""
    return reviews.results(context, reviews.open_review(context, judging, body or ReviewRequest()))


@router.get("/reviews")
def list_reviews(context: ContextDep, caller: CurrentDeveloper, page: LargePageDep) -> list[Review]:
    """List your reviews, newest first. An admin gets everyone's."""
    return context.ledger.reviews.recent(caller, *page)


@router.get("/reviews/{review_id}")
def results(review: OwnedReview, context: ContextDep) -> Results:
    """Get people's win rate, and their agreement with each other and with the judge."""
    return reviews.results(context, review)


@router.post("/reviews/{review_id}/close")
def close(review: OwnedReview, context: ContextDep) -> Results:
    """Make the review's link stop working. Its votes are kept."""
    return reviews.results(context, reviews.close(context, review))


@router.post("/reviews/{review_id}/reopen")
def reopen(review: OwnedReview, context: ContextDep) -> Results:
    """Give a closed review a new link."""
    return reviews.results(context, reviews.reopen(context, review))
