"""Routes for verdicts by a model."""

from functools import partial
from typing import Annotated

from fastapi import APIRouter, Depends

from domain.errors import Conflict, Forbidden, InvalidInput, PaddockError
from domain.evaluation.comparison import Comparison, Exchange, Side
from domain.evaluation.judging import Consistency, JudgedBoard, Judging, JudgingRequest
from domain.submission.submission import Developer, Outcome
from paddock.api.auth import Caller, TheContext, require_key
from paddock.api.paging import Page
from paddock.api.uploads import LARGE_BODY
from services.context import Context
from services.evaluation.judge_requests import judged_board, record
from services.runs import dispatch

router = APIRouter(tags=["judging"])


def _own_judging(judging_id: str, context: TheContext, caller: Caller) -> Judging:
    judging = context.ledger.judge_runs.get(judging_id)
    if not caller.admin and judging.developer_uid != caller.uid:
        raise Forbidden("That judging belongs to another developer.")
    return judging


OwnJudging = Annotated[Judging, Depends(_own_judging)]


@router.post("/judgings", openapi_extra=LARGE_BODY)
def judge(request: JudgingRequest, context: TheContext, caller: Caller) -> Judging:
    """Start a judge run over every pair of the submissions."""
    return _start(context, request, caller, needs_judge=True)


@router.get("/judgings/{judging_id}")
def progress(judging: OwnJudging) -> Judging:
    return judging


@router.get("/judged_leaderboards", dependencies=[Depends(require_key)])
def judged_leaderboards(context: TheContext, page: Page) -> list[JudgedBoard]:
    """One for each judge. None of them touches the ratings by people's votes."""
    return [judged_board(context, name) for name in page.of(context.ledger.judge_runs.judges())]


@router.post("/comparisons", openapi_extra=LARGE_BODY)
def compare(request: JudgingRequest, context: TheContext, caller: Caller) -> Judging:
    """As `POST /judgings`, for two submissions. Without a judge it only gathers their replies."""
    if len(request.submissions) != 2:
        raise InvalidInput("submissions: name two.")
    return _start(context, request, caller, needs_judge=False)


@router.get("/comparisons/{judging_id}")
def comparison(judging: OwnJudging, context: TheContext) -> Comparison:
    if judging.outcome is not Outcome.COMPLETED or len(judging.submissions) != 2:
        raise Conflict("That is no completed judging of two submissions.")
    store, (a, b) = context.ledger.judge_runs, judging.submissions
    conversations, replies_a, replies_b = store.conversations(judging), *map(store.replies, (a, b))
    rulings = [
        each
        for each in (store.rulings(judging.judge) if judging.judge else ())
        if {each.a, each.b} == {a, b} and each.conversation in conversations
    ]
    scores = {
        each.conversation: each.score if each.a == a else 1 - each.score
        for each in rulings
        if each.score is not None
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
                score=scores.get(key),
            )
            for key, conversation in conversations.items()
        ),
    )


def _start(
    context: Context, request: JudgingRequest, caller: Developer, needs_judge: bool
) -> Judging:
    judging = record(context, request, caller, needs_judge)

    def failed(error: PaddockError) -> None:
        context.ledger.judge_runs.update(judging.id, detail=f"queued. {error}")

    dispatch.in_background(partial(dispatch.start_judging, judging.id), failed)
    return judging
