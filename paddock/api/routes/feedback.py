"""Routes for thumbs up or down on a submission's chats."""

from contextlib import suppress

from fastapi import APIRouter

from domain.arena.feedback import FeedbackPage, FeedbackRequest
from domain.errors import NotFound
from domain.values import Value
from paddock.api.auth import Caller, Own, TheContext
from paddock.api.paging import LongPage

router = APIRouter(prefix="/feedback", tags=["feedback"])


class Totals(Value):
    thumbs_up: int
    thumbs_down: int


@router.post("/{submission_id}")
def give(request: FeedbackRequest, submission: Own, context: TheContext, caller: Caller) -> Totals:
    """A user's second word on the same chat replaces the first. Thumbs never enter the rating."""
    voter = context.ledger.arena.pseudonym(caller.uid, request.user_id)
    totals = context.ledger.feedback.add(submission.id, voter, request)
    return Totals(thumbs_up=totals.up, thumbs_down=totals.down)


@router.get("/{submission_id}")
def read(submission_id: str, context: TheContext, caller: Caller, page: LongPage) -> FeedbackPage:
    """Newest first. An unknown id has none, as Chaiverse clients expect."""
    with suppress(NotFound):
        caller.require_access(context.ledger.submissions.get(submission_id))
    return FeedbackPage.of(submission_id, *context.ledger.feedback.page(submission_id, *page))
