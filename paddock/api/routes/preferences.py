"""Routes that export votes as preference data (prompt, chosen, rejected)."""

from collections.abc import Iterator
from itertools import islice
from typing import Literal

from fastapi import APIRouter, Depends
from fastapi.responses import StreamingResponse

from domain.arena.battle import Preference
from domain.chat.formatter import Formatter
from domain.formats.tables import csv_line
from domain.submission.plan import Plan
from paddock.api.auth import ContextDep, OwnedSubmission, require_admin

Format = Literal["jsonl", "csv"]
_MEDIA_TYPES = {"jsonl": "application/x-ndjson", "csv": "text/csv"}
_ROWS = {
    "content": {kind: {"schema": Preference.model_json_schema()} for kind in _MEDIA_TYPES.values()}
}

router = APIRouter(
    tags=["preferences"], default_response_class=StreamingResponse, responses={200: _ROWS}
)


@router.get("/models/{submission_id}/preferences")
def of_submission(
    submission: OwnedSubmission, context: ContextDep, format: Format = "jsonl"
) -> StreamingResponse:
    """Export the battles that a submission won or lost, with prompts in its own format."""
    formatter = submission.plan.formatter if isinstance(submission.plan, Plan) else Formatter()
    rows = (Preference.of(battle, formatter) for battle in context.ledger.arena.won(submission.id))
    return _download(rows, f"{submission.id}-preferences", format)


@router.get("/preferences", dependencies=[Depends(require_admin)])
def of_all(context: ContextDep, format: Format = "jsonl") -> StreamingResponse:
    """Export every battle that had a winner. Admins only."""
    rows = (Preference.of(battle, Formatter()) for battle in context.ledger.arena.won())
    return _download(rows, "preferences", format)


def _download(rows: Iterator[Preference], stem: str, format: Format) -> StreamingResponse:
    def line(row: Preference) -> str:
        if format == "csv":
            return csv_line(row.model_dump(mode="json").values())
        return row.model_dump_json(ensure_ascii=True) + "\n"

    def chunks() -> Iterator[str]:
        if format == "csv":  # Excel needs the byte order mark to read UTF-8.
            yield "\ufeff" + ",".join(Preference.model_fields) + "\r\n"
        while chunk := "".join(map(line, islice(rows, 100))):
            yield chunk

    headers = {"Content-Disposition": f'attachment; filename="{stem}.{format}"'}
    return StreamingResponse(chunks(), media_type=_MEDIA_TYPES[format], headers=headers)
