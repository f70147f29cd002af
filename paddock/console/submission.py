"""A submission's page and actions. Only its owner and admins see the log and flagged replies."""

from typing import Literal

from fastapi import APIRouter, Response
from fastapi.concurrency import run_in_threadpool
from prefect.settings import get_current_settings

from domain.submission.lifecycle import Status
from domain.submission.record import Record
from domain.submission.submission import Stage
from domain.submission.variants import differences, distinct_names, versioned
from paddock.api.routes import preferences
from paddock.console import charts
from paddock.console.pages import download_or, page, redirect
from paddock.console.visitor import AllowedVisitor, OwnedSubmission
from services.runs.dispatch import RUN_PATH
from services.submissions import actions

router = APIRouter(prefix="/s/{submission_id}")

MAX_LOG_LINES = 400
MAX_HISTORY_POINTS = 120
MAX_LIST_ROWS = 12  # for opponents and flagged replies
_STATUS_AFTER = {
    "deactivate": Status.INACTIVE,
    "redeploy": Status.PENDING,
    "teardown": Status.TORNDOWN,
}


@router.get("")
def show(submission_id: str, visitor: AllowedVisitor) -> Response:
    context = visitor.context
    ledger = context.ledger
    submission = ledger.submissions.get(submission_id)
    submission_id = submission.id  # The URL may hold an alias.
    is_owner = visitor.owns(submission)
    record = context.records.get(submission_id, public=not is_owner)
    past = tuple(ledger.leaderboards.history(submission_id, at_most=MAX_HISTORY_POINTS))
    opponents = ledger.arena.head_to_head(submission_id, MAX_LIST_ROWS)
    opponent_names = distinct_names(ledger.submissions.names([each.rival for each in opponents]))
    other_version = ledger.leaderboards.nearest_version(submission_id)
    versions = [record, context.records.get(other_version, not is_owner)] if other_version else []
    return page(
        visitor,
        "submission",
        record=record,
        is_owner=is_owner,
        other_version=other_version,
        difference=differences(versions).get(submission_id),
        tied_ranks=ledger.leaderboards.shared_ranks([record.rank] if record.rank else []),
        latency=record.latencies and charts.latency(record.latencies),
        throughput=record.latencies and charts.throughput(record.latencies),
        history=past and charts.history(past),
        opponents=opponents,
        opponent_names=opponent_names,
        max_rows=MAX_LIST_ROWS,
        timeline=_timeline(record),
        log=ledger.logs.last_lines(submission_id, MAX_LOG_LINES) if is_owner else [],
        flagged=ledger.samples.flagged(submission_id, submission.score) if is_owner else [],
        prefect_url=get_current_settings().ui_url,
        run_path=RUN_PATH,
    )


@router.get("/preferences")
async def download(
    submission: OwnedSubmission, visitor: AllowedVisitor, format: preferences.Format = "jsonl"
) -> Response:
    file = await run_in_threadpool(preferences.of_submission, submission, visitor.context, format)
    reason = (
        f"{versioned(submission.name, submission.id)} has not won or lost a battle here yet. "
        "Ties and imported votes give no preference pairs."
    )
    return await download_or(visitor, file, reason, back=f"/s/{submission.id}")


@router.post("/do/{action}")
def act(
    action: Literal["deactivate", "redeploy", "teardown", "resubmit"],
    submission: OwnedSubmission,
    visitor: AllowedVisitor,
) -> Response:
    if action == "resubmit":  # Only for blends, which have no resubmit form.
        submission = actions.resubmit(visitor.context, submission, {}, visitor.require_developer())
    else:
        actions.change_status(
            visitor.context, submission, _STATUS_AFTER[action], visitor.require_developer().uid
        )
    return redirect(f"/s/{submission.id}")


def _timeline(record: Record) -> dict[str, list[Stage]]:
    """The stages since the latest deploy, by flow. A repeated stage shows its total time."""
    pending = [each.timestamp for each in record.history if each.status is Status.PENDING]
    flows: dict[str, dict[str, Stage]] = {}
    for stage in record.stages:
        if stage.started < pending[-1]:
            continue
        stages = flows.setdefault(stage.flow, {})
        earlier = stages.get(stage.name)
        if earlier and stage.seconds is not None:
            stage = stage.model_copy(update={"seconds": stage.seconds + (earlier.seconds or 0)})
        stages[stage.name] = stage
    return {flow: list(stages.values()) for flow, stages in flows.items()}
