"""A submission's page, and its buttons. Its log and its flagged replies are its developer's."""

from typing import Literal

from fastapi import APIRouter, Response
from prefect.settings import get_current_settings

from domain.submission.lifecycle import Status
from domain.submission.record import Record
from domain.submission.submission import Stage
from paddock.api.routes import preferences
from paddock.console import charts
from paddock.console.pages import page, see
from paddock.console.visitor import Guest, Own
from services.submissions import actions

router = APIRouter(prefix="/s/{submission_id}")

LOG_LINES = 400
POINTS = 120  # of a rating's history
SHOWN = 12  # rivals, and flagged replies
_LEADS_TO = {"deactivate": Status.INACTIVE, "redeploy": Status.PENDING, "teardown": Status.TORNDOWN}


@router.get("")
def show(submission_id: str, visitor: Guest) -> Response:
    context, ledger = visitor.context, visitor.context.ledger
    submission = ledger.submissions.get(submission_id)
    own = visitor.owns(submission)
    record = context.records.get(submission_id, public=not own)
    past = tuple(ledger.leaderboards.history(submission_id, at_most=POINTS))
    rivals = ledger.arena.head_to_head(submission_id, SHOWN)
    known = ledger.submissions.names([each.rival for each in rivals])
    return page(
        visitor,
        "submission",
        record=record,
        own=own,
        shared=ledger.leaderboards.shared_ranks([record.rank] if record.rank else []),
        latency=record.latencies and charts.latency(record.latencies),
        throughput=record.latencies and charts.throughput(record.latencies),
        history=past and charts.history(past),
        rivals=rivals,
        known=known,
        shown=SHOWN,
        timeline=_timeline(record),
        log=ledger.logs.last_lines(submission_id, LOG_LINES) if own else [],
        flagged=ledger.samples.flagged(submission_id, submission.score) if own else [],
        prefect=get_current_settings().ui_url,
    )


@router.get("/preferences")
def download(submission: Own, visitor: Guest, format: preferences.Format = "jsonl") -> Response:
    return preferences.of_submission(submission, visitor.context, format)


@router.post("/do/{action}")
def act(
    action: Literal["deactivate", "redeploy", "teardown", "resubmit"],
    submission: Own,
    visitor: Guest,
) -> Response:
    if action == "resubmit":  # A blend, which has no form.
        submission = actions.resubmit(visitor.context, submission, {}, visitor.member)
    else:
        actions.change_status(visitor.context, submission, _LEADS_TO[action], visitor.member.uid)
    return see(f"/s/{submission.id}")


def _timeline(record: Record) -> dict[str, list[Stage]]:
    """By flow, since the latest deployment. A stage that ran for each batch is shown once."""
    pending = [each.timestamp for each in record.history if each.status is Status.PENDING]
    flows: dict[str, dict[str, Stage]] = {}
    for stage in (each for each in record.stages if each.started >= pending[-1]):
        stages = flows.setdefault(stage.flow, {})
        if (before := stages.get(stage.name)) and stage.seconds is not None:
            stage = stage.model_copy(update={"seconds": stage.seconds + (before.seconds or 0)})
        stages[stage.name] = stage
    return {flow: list(stages.values()) for flow, stages in flows.items()}
