"""Routes for the two models that judge: the ranker, and the family-friendly classifier."""

from typing import Annotated

from fastapi import APIRouter, Depends, Path
from fastapi.concurrency import run_in_threadpool

from domain.evaluation.probes import ProbeSet
from domain.evaluation.reward_training import Training
from domain.submission.record_rules import BUILT_IN_RANKER
from domain.values import Value
from paddock.api.auth import Caller, TheContext, require_admin, require_key
from paddock.api.paging import Page
from paddock.api.uploads import FILE_BODY, Upload, process
from services.evaluation import classifier_choice, reward_models

router = APIRouter(tags=["rankers and scores"], dependencies=[Depends(require_key)])

_ADMINS = [Depends(require_admin)]


class Rankers(Value):
    default: str  # for new submissions
    trainings: tuple[Training, ...]


class ProbeInfo(Value):
    version: str
    conversations: int


@router.get("/rankers")
def list_rankers(context: TheContext, page: Page) -> Rankers:
    """Newest first."""
    default = reward_models.default_ranker(context) or BUILT_IN_RANKER
    return Rankers(default=default, trainings=tuple(page.of(context.ledger.rankers.all())))


@router.post("/rankers", dependencies=_ADMINS, openapi_extra=FILE_BODY)
async def train(file: Upload, context: TheContext, caller: Caller) -> Training:
    """Start a `train-reward` run on a preference file, or with no body, on the arena's votes."""
    training = await process(context, reward_models.record, file, caller.uid)
    return await run_in_threadpool(reward_models.start, context, training.version)


@router.post("/rankers/{version}/resume", dependencies=_ADMINS)
def resume(version: Annotated[int, Path(ge=1, lt=2**31)], context: TheContext) -> Training:
    return reward_models.resume(context, version)


@router.post("/rankers/rollback", dependencies=_ADMINS)
def roll_back(context: TheContext) -> Training:
    """Go back to the default before this one. Gives the ranker that is no longer promoted."""
    return context.ledger.rankers.roll_back()


@router.put("/probes", dependencies=_ADMINS, openapi_extra=FILE_BODY)
async def use_probes(file: Upload, context: TheContext) -> ProbeInfo:
    """Score on this file's conversations from now on."""
    return await process(context, _use_file, file)


@router.delete("/probes", dependencies=_ADMINS)
def use_built_in_probes(context: TheContext) -> ProbeInfo:
    return _use(context, None)


@router.post("/rescore", dependencies=_ADMINS)
def rescore(context: TheContext) -> classifier_choice.Rescoring:
    """Start a `score` run for each submission whose score is by another classifier or probes."""
    return classifier_choice.rescore(context)


def _use_file(context: TheContext, content: bytes, name: str) -> ProbeInfo:
    return _use(context, ProbeSet.read(content, name))


def _use(context: TheContext, probes: ProbeSet | None) -> ProbeInfo:
    context.ledger.scoring.use_probes(probes)
    used = context.ledger.scoring.probe_set()
    return ProbeInfo(version=used.version, conversations=len(used.probes))
