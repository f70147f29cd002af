"""Routes for thumbs up or down on a submission's chats."""

from contextlib import suppress

from fastapi import APIRouter

from domain.errors import NotFound
from domain.values import Value
from paddock.api.auth import ContextDep, CurrentDeveloper, OwnedSubmission
from paddock.api.paging import LargePageDep
from paddock.api.schemas.conversations import FeedbackRequest
from paddock.api.schemas.feedback import FeedbackPage

router = APIRouter(prefix="/feedback", tags=["feedback"])


class Totals(Value):
    thumbs_up: int
    thumbs_down: int


@router.post("/{submission_id}")
def give(
    request: FeedbackRequest,
    submission: OwnedSubmission,
    context: ContextDep,
    caller: CurrentDeveloper,
) -> Totals:
    """Give a thumbs up or down, replacing the user's earlier feedback on the same chat.

    Feedback does not affect ratings.
    """
    voter = context.ledger.arena.pseudonym(caller.uid, request.user_id)
    totals = context.ledger.feedback.add(submission.id, voter, request)
    return Totals(thumbs_up=totals.up, thumbs_down=totals.down)


@router.get("/{submission_id}")
def read(
    submission_id: str, context: ContextDep, caller: CurrentDeveloper, page: LargePageDep
) -> FeedbackPage:
    """List feedback, newest first. It is empty for an unknown id, as Chaiverse clients expect."""
    with suppress(NotFound):
        submission = context.ledger.submissions.get(submission_id)
        caller.require_access(submission)
        submission_id = submission.id
    totals, entries = context.ledger.feedback.page(submission_id, page.limit, page.offset)
    return FeedbackPage.of(submission_id, totals, entries)
