"""Routes for judge runs, in which a model compares the replies of submissions."""

from typing import Annotated

from fastapi import APIRouter, Depends, Request

from domain.chat.conversation import Conversation
from domain.errors import Conflict, Forbidden, InvalidInput
from domain.evaluation.comparison import Comparison, Exchange, Side
from domain.evaluation.judging import Consistency, JudgedBoard, Judging
from domain.formats.conversation_file import read_conversations
from domain.submission.submission import Developer, Outcome
from domain.values import Value
from paddock.api.auth import ContextDep, CurrentDeveloper, require_key
from paddock.api.paging import PageDep
from paddock.api.schemas.conversations import JudgingRequest
from paddock.api.uploads import FILE_BODY, LARGE_BODY, UploadDep, max_body_bytes, process_upload
from services.context import Context
from services.evaluation.judge_requests import judged_board, record, start

router = APIRouter(tags=["judging"])


class StartedJudging(Judging):
    warnings: tuple[str, ...]


class Conversations(Value):
    conversations: tuple[Conversation, ...]
    warnings: tuple[str, ...]


def _owned_judging(judging_id: str, context: ContextDep, caller: CurrentDeveloper) -> Judging:
    judging = context.ledger.judge_runs.get(judging_id)
    if not caller.admin and judging.developer_uid != caller.uid:
        raise Forbidden("That judging belongs to another developer.")
    return judging


OwnedJudging = Annotated[Judging, Depends(_owned_judging)]


@router.post("/conversations/read", dependencies=[Depends(require_key)], openapi_extra=FILE_BODY)
async def read_file(file: UploadDep, request: Request, context: ContextDep) -> Conversations:
    """Read a character card, a chat log or a data set as conversations. Nothing is stored."""
    return await process_upload(context, _read_file, file, max_body_bytes(request))


@router.post("/judgings", openapi_extra=LARGE_BODY)
def judge(
    body: JudgingRequest, request: Request, context: ContextDep, caller: CurrentDeveloper
) -> StartedJudging:
    """Start a judge run that compares every pair of the given submissions."""
    return _start(context, body, request, caller, needs_judge=True)


@router.get("/judgings/{judging_id}")
def progress(judging: OwnedJudging) -> Judging:
    """Get the progress of a judge run or a comparison."""
    return judging


@router.get("/judged_leaderboards", dependencies=[Depends(require_key)])
def judged_leaderboards(context: ContextDep, page: PageDep) -> list[JudgedBoard]:
    """List the model-judged leaderboards, one per judge. They never affect the human ratings."""
    judges = page.slice(context.ledger.judge_runs.judges())
    return [judged_board(context, name) for name in judges]


@router.post("/comparisons", openapi_extra=LARGE_BODY)
def compare(
    body: JudgingRequest, request: Request, context: ContextDep, caller: CurrentDeveloper
) -> StartedJudging:
    """Start comparing two submissions. Without a judge, this only collects their replies."""
    if len(body.submissions) != 2:
        raise InvalidInput("submissions: name exactly two.")
    return _start(context, body, request, caller, needs_judge=False)


@router.get("/comparisons/{judging_id}")
def comparison(judging: OwnedJudging, context: ContextDep) -> Comparison:
    """Get the result of a completed comparison."""
    if judging.outcome is not Outcome.COMPLETED or len(judging.submissions) != 2:
        raise Conflict("That judging is not a completed comparison of two submissions.")
    judge_runs = context.ledger.judge_runs
    a, b = judging.submissions
    conversations = judge_runs.conversations(judging)
    replies_a = judge_runs.replies(a)
    replies_b = judge_runs.replies(b)
    all_rulings = judge_runs.rulings(judging.judge) if judging.judge else ()
    rulings = [
        ruling
        for ruling in all_rulings
        if {ruling.a, ruling.b} == {a, b} and ruling.conversation in conversations
    ]
    scores_of_a = {
        ruling.conversation: ruling.score if ruling.a == a else 1 - ruling.score
        for ruling in rulings
        if ruling.score is not None
    }
    return Comparison(
        a=Side.of(context.records.get(a), [replies_a[key] for key in conversations]),
        b=Side.of(context.records.get(b), [replies_b[key] for key in conversations]),
        judge=judging.judge,
        consistency=Consistency.of(rulings) if judging.judge else None,
        exchanges=tuple(
            Exchange(
                conversation=conversation,
                reply_a=replies_a[key],
                reply_b=replies_b[key],
                score=scores_of_a.get(key),
            )
            for key, conversation in conversations.items()
        ),
    )


def _read_file(_: Context, content: bytes, name: str, max_bytes: int) -> Conversations:
    return Conversations(**read_conversations(content, name, max_bytes)._asdict())


def _start(
    context: Context, body: JudgingRequest, request: Request, caller: Developer, needs_judge: bool
) -> StartedJudging:
    parsed, warnings = body.read(max_body_bytes(request))
    judging = record(context, parsed, caller, needs_judge)
    start(context, judging)
    return StartedJudging(**dict(judging), warnings=tuple(warnings))
