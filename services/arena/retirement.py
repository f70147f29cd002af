"""Finds the submissions that score below `friendly_floor`, or due to be torn down."""

from datetime import UTC, datetime

from domain.submission.friendliness import Share
from domain.submission.lifecycle import Status
from domain.submission.submission import ADMIN, Submission
from services.context import Context


def below_floor(context: Context) -> list[tuple[Submission, Share]]:
    """The deployed submissions whose family-friendly score is clearly below `friendly_floor`.

    A first score counts only when it is complete: testing after every batch would retire far more
    than the nominal 2.5% by chance. A complete score counts even during another `score` run.
    """
    settings = context.settings
    if settings.friendly_floor is None:
        return []
    ledger = context.ledger
    being_scored = {name for name, run in ledger.runs.open_runs() if run.flow == "score"}
    method = ledger.scoring.method()
    found = []
    for submission in ledger.submissions.with_status(Status.DEPLOYED):
        share = submission.share_below(settings.friendly_floor, method)
        if share is None or submission.score is None:
            continue
        complete = (
            submission.score.samples >= settings.score_samples
            or share.conservative_error <= settings.score_target_error
            or submission.id not in being_scored
        )
        if complete:
            found.append((submission, share))
    return found


def past_grace(context: Context) -> list[Submission]:
    """The submissions retired more than `retire_grace` seconds ago, unless pinned or aliased."""
    aliased = {alias.submission_id for alias in context.ledger.aliases.visible_to(ADMIN)}
    submissions = context.ledger.submissions
    found = []
    for submission in submissions.with_status(Status.INACTIVE):
        if submission.retired and not submission.pinned and submission.id not in aliased:
            retired_at = submissions.history(submission.id)[-1].timestamp
            if (datetime.now(UTC) - retired_at).total_seconds() >= context.settings.retire_grace:
                found.append(submission)
    return found
