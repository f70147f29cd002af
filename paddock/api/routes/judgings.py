"""Routes for judge runs, in which a model compares the replies of submissions."""

from typing import Annotated

from fastapi import APIRouter, Depends, Query, Request

from domain.chat.conversation import Conversation
from domain.errors import Forbidden, InvalidInput
from domain.evaluation.comparison import Comparison, PairVerdict
from domain.evaluation.judging import JudgedBoard, Judging
from domain.formats.conversation_file import read_conversations
from domain.submission.submission import Developer
from domain.values import Text, Value
from paddock.api.auth import ContextDep, CurrentDeveloper, require_key
from paddock.api.paging import PageDep
from paddock.api.schemas.conversations import JudgingRequest
from paddock.api.uploads import FILE_BODY, LARGE_BODY, UploadDep, max_body_bytes, process_upload
from services.context import Context
from services.evaluation.comparisons import load_comparison, pair_verdicts
from services.evaluation.judge_requests import record, start
from services.evaluation.judged_boards import judged_board

router = APIRouter(tags=["judging"])


class StartedJudging(Judging):
    warnings: tuple[str, ...]


class Conversations(Value):
    conversations: tuple[Conversation, ...]
    warnings: tuple[str, ...]


def owned_judging(judging_id: str, context: ContextDep, caller: CurrentDeveloper) -> Judging:
    judging = context.ledger.judge_runs.get(judging_id)
    if not caller.admin and judging.developer_uid != caller.uid:
        raise Forbidden("That judging belongs to another developer.")
    return judging


OwnedJudging = Annotated[Judging, Depends(owned_judging)]


@router.post("/conversations/read", dependencies=[Depends(require_key)], openapi_extra=FILE_BODY)
async def read_file(file: UploadDep, request: Request, context: ContextDep) -> Conversations:
    """Read a character card, a chat log or a data set as conversations. Nothing is stored."""
    return await process_upload(context, _read_file, file, max_body_bytes(request))


@router.post("/judgings", openapi_extra=LARGE_BODY)
def judge(
    body: JudgingRequest, request: Request, context: ContextDep, caller: CurrentDeveloper
) -> StartedJudging:
    """Start a judge run that compares every pair of the given submissions."""
    return _start(context, body, request, caller)


@router.get("/judgings/{judging_id}")
def progress(judging: OwnedJudging) -> Judging:
    """Get the progress of a judge run or a comparison."""
    return judging


@router.get("/judgings/{judging_id}/verdicts")
def verdicts(judging: OwnedJudging, context: ContextDep) -> list[PairVerdict]:
    """Get the verdict on each pair of a completed judge run, as a comparison would give it."""
    return pair_verdicts(context, judging)


@router.get("/judged_leaderboards", dependencies=[Depends(require_key)])
def judged_leaderboards(
    context: ContextDep,
    page: PageDep,
    judge: Annotated[Text | None, Query(description="Only this judge's, even if empty.")] = None,
) -> list[JudgedBoard]:
    """List the model-judged leaderboards, one per judge. They never affect the human ratings."""
    judges = page.slice([judge] if judge else context.ledger.judge_runs.judges())
    return [judged_board(context, name) for name in judges]


@router.post("/comparisons", openapi_extra=LARGE_BODY)
def compare(
    body: JudgingRequest, request: Request, context: ContextDep, caller: CurrentDeveloper
) -> StartedJudging:
    """Start comparing two contestants."""
    if len(body.submissions) != 2:
        raise InvalidInput("submissions: name exactly two.")
    return _start(context, body, request, caller)


@router.get("/comparisons/{judging_id}")
def comparison(judging: OwnedJudging, context: ContextDep) -> Comparison:
    """Get the result of a completed comparison."""
    return load_comparison(context, judging)


def _read_file(_: Context, content: bytes, name: str, max_bytes: int) -> Conversations:
    return Conversations(**read_conversations(content, name, max_bytes)._asdict())


def _start(
    context: Context, body: JudgingRequest, request: Request, caller: Developer
) -> StartedJudging:
    parsed, warnings = body.read(max_body_bytes(request))
    judging = record(context, parsed, caller)
    start(context, judging)
    return StartedJudging(**dict(judging), warnings=tuple(warnings))
