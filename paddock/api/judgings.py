"""Routes for verdicts by a model."""

from functools import partial
from typing import Annotated

from fastapi import APIRouter, Depends

from domain.comparison import Comparison, Exchange, Side
from domain.errors import Conflict, Forbidden, InvalidInput, PaddockError
from domain.judging import Consistency, JudgedBoard, Judging, JudgingRequest
from domain.submission import Developer, Outcome
from flows import dispatch
from flows.judging import judged_board, record
from flows.world import World
from paddock.api.auth import Caller, TheWorld, require_key
from paddock.api.paging import Page
from paddock.api.uploads import LARGE_BODY

router = APIRouter(tags=["judging"])


def _own_judging(judging_id: str, world: TheWorld, caller: Caller) -> Judging:
    judging = world.ledger.judgings.get(judging_id)
    if not caller.admin and judging.developer_uid != caller.uid:
        raise Forbidden("That judging belongs to another developer.")
    return judging


OwnJudging = Annotated[Judging, Depends(_own_judging)]


@router.post("/judgings", openapi_extra=LARGE_BODY)
def judge(request: JudgingRequest, world: TheWorld, caller: Caller) -> Judging:
    """Start a judge run over every pair of the submissions."""
    return _start(world, request, caller, needs_judge=True)


@router.get("/judgings/{judging_id}")
def progress(judging: OwnJudging) -> Judging:
    return judging


@router.get("/judged_leaderboards", dependencies=[Depends(require_key)])
def judged_leaderboards(world: TheWorld, page: Page) -> list[JudgedBoard]:
    """One for each judge. None of them touches the ratings by people's votes."""
    return [judged_board(world, name) for name in page.of(world.ledger.judgings.judges())]


@router.post("/comparisons", openapi_extra=LARGE_BODY)
def compare(request: JudgingRequest, world: TheWorld, caller: Caller) -> Judging:
    """As `POST /judgings`, for two submissions. Without a judge it only gathers their replies."""
    if len(request.submissions) != 2:
        raise InvalidInput("submissions: name two.")
    return _start(world, request, caller, needs_judge=False)


@router.get("/comparisons/{judging_id}")
def comparison(judging: OwnJudging, world: TheWorld) -> Comparison:
    if judging.outcome is not Outcome.COMPLETED or len(judging.submissions) != 2:
        raise Conflict("That is no completed judging of two submissions.")
    store, (a, b) = world.ledger.judgings, judging.submissions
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
        a=Side.of(world.records.get(a), [replies_a[key] for key in conversations]),
        b=Side.of(world.records.get(b), [replies_b[key] for key in conversations]),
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


def _start(world: World, request: JudgingRequest, caller: Developer, needs_judge: bool) -> Judging:
    judging = record(world, request, caller, needs_judge)

    def failed(error: PaddockError) -> None:
        world.ledger.judgings.update(judging.id, detail=f"queued. {error}")

    dispatch.in_background(partial(dispatch.start_judging, judging.id), failed)
    return judging
