"""Routes that export votes and verdicts as preference data (prompt, chosen, rejected)."""

from collections.abc import Iterator
from itertools import islice
from typing import Any, Literal

from fastapi import APIRouter, Depends
from fastapi.responses import StreamingResponse

from domain.arena.battle import Preference
from domain.arena.keeps.turn import KeptPreference
from domain.chat.formatter import Formatter
from domain.errors import Conflict
from domain.formats.tables import csv_line
from domain.review.exports import JudgedPreference
from domain.submission.plan import Plan
from domain.submission.submission import Outcome, Submission
from paddock.api.auth import ContextDep, CurrentDeveloper, OwnedSubmission, require_admin
from paddock.api.routes.judgings import OwnedJudging
from paddock.api.routes.reviews import OwnedReview
from services.evaluation import judged_pairs, reviews
from services.evaluation.kept_pairs import kept_pairs

Format = Literal["jsonl", "csv"]
_MEDIA_TYPES = {"jsonl": "application/x-ndjson", "csv": "text/csv"}


def _rows(kind: type[Preference]) -> dict[str, Any]:
    schema = {"schema": kind.model_json_schema()}
    return {"content": dict.fromkeys(_MEDIA_TYPES.values(), schema)}


router = APIRouter(
    tags=["preferences"],
    default_response_class=StreamingResponse,
    responses={200: _rows(Preference)},
)


@router.get("/models/{submission_id}/preferences")
def of_submission(
    submission: OwnedSubmission, context: ContextDep, format: Format = "jsonl"
) -> StreamingResponse:
    """Export the battles that a submission won or lost, with prompts in its own format."""
    formatter = _formatter(submission)
    rows = (Preference.of(battle, formatter) for battle in context.ledger.arena.won(submission.id))
    return _download(rows, f"{submission.id}-preferences", format)


@router.get("/preferences", dependencies=[Depends(require_admin)])
def of_all(context: ContextDep, format: Format = "jsonl") -> StreamingResponse:
    """Export every battle that had a winner. Admins only."""
    rows = (Preference.of(battle, Formatter()) for battle in context.ledger.arena.won())
    return _download(rows, "preferences", format)


@router.get("/kept_preferences", responses={200: _rows(KeptPreference)})
def all_kept(
    context: ContextDep, caller: CurrentDeveloper, format: Format = "jsonl"
) -> StreamingResponse:
    """Export the kept and discarded replies of your chats with `arena` (an admin: everybody's)."""
    return _download(kept_pairs(context, caller, Formatter()), "kept", format, KeptPreference)


@router.get("/models/{submission_id}/kept_preferences", responses={200: _rows(KeptPreference)})
def kept_of_submission(
    submission: OwnedSubmission,
    context: ContextDep,
    caller: CurrentDeveloper,
    format: Format = "jsonl",
) -> StreamingResponse:
    """Export those of your kept pairs that a submission won or lost, in its own format."""
    rows = kept_pairs(context, caller, _formatter(submission), submission.id)
    return _download(rows, f"{submission.id}-kept", format, KeptPreference)


@router.get("/reviews/{review_id}/preferences")
def of_review(
    review: OwnedReview, context: ContextDep, format: Format = "jsonl"
) -> StreamingResponse:
    """Export people's votes in a review, except for ties."""
    return _download(reviews.preferences(context, review), f"review-{review.id}", format)


@router.get("/judged_preferences", responses={200: _rows(JudgedPreference)})
def all_judged(
    context: ContextDep, caller: CurrentDeveloper, format: Format = "jsonl"
) -> StreamingResponse:
    """Export the model-judged pairs of your comparisons and judge runs (an admin: all)."""
    rows = judged_pairs.of_developer(context, caller, Formatter())
    return _download(rows, "model-judged", format, JudgedPreference)


@router.get("/models/{submission_id}/judged_preferences", responses={200: _rows(JudgedPreference)})
def judged_of_submission(
    submission: OwnedSubmission,
    context: ContextDep,
    caller: CurrentDeveloper,
    format: Format = "jsonl",
) -> StreamingResponse:
    """Export those of your model-judged pairs that a submission won or lost, in its own format."""
    rows = judged_pairs.of_developer(context, caller, _formatter(submission), submission.id)
    return _download(rows, f"{submission.id}-model-judged", format, JudgedPreference)


@router.get("/judgings/{judging_id}/preferences", responses={200: _rows(JudgedPreference)})
def of_judging(
    judging: OwnedJudging, context: ContextDep, format: Format = "jsonl"
) -> StreamingResponse:
    """Export the model-judged pairs of one completed comparison or judge run."""
    if judging.outcome is not Outcome.COMPLETED:
        raise Conflict(f"The judging {judging.id} has not completed.")
    rows = judged_pairs.of_judging(context, judging, Formatter())
    return _download(rows, f"{judging.id}-model-judged", format, JudgedPreference)


def _formatter(submission: Submission) -> Formatter:
    return submission.plan.formatter if isinstance(submission.plan, Plan) else Formatter()


def _download(
    rows: Iterator[Preference], stem: str, format: Format, kind: type[Preference] = Preference
) -> StreamingResponse:
    def line(row: Preference) -> str:
        if format == "csv":
            return csv_line(row.model_dump(mode="json").values())
        return row.model_dump_json(ensure_ascii=True) + "\n"

    def chunks() -> Iterator[str]:
        if format == "csv":  # Excel needs the byte order mark to read UTF-8.
            yield "\ufeff" + ",".join(kind.model_fields) + "\r\n"
        while chunk := "".join(map(line, islice(rows, 100))):
            yield chunk

    headers = {"Content-Disposition": f'attachment; filename="{stem}.{format}"'}
    return StreamingResponse(chunks(), media_type=_MEDIA_TYPES[format], headers=headers)
