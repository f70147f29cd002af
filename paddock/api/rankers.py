"""Routes for the two models that judge: the ranker, and the family-friendly classifier."""

from typing import Annotated

from fastapi import APIRouter, Depends, Path
from fastapi.concurrency import run_in_threadpool

from domain.probes import ProbeSet
from domain.ranker import Training
from domain.record_rules import BUILT_IN_RANKER
from domain.values import Value
from flows import rankers, scoring
from paddock.api.auth import Caller, TheWorld, require_admin, require_key
from paddock.api.paging import Page
from paddock.api.uploads import FILE_BODY, Upload, process

router = APIRouter(tags=["rankers and scores"], dependencies=[Depends(require_key)])

_ADMINS = [Depends(require_admin)]


class Rankers(Value):
    default: str  # for new submissions
    trainings: tuple[Training, ...]


class ProbeInfo(Value):
    version: str
    conversations: int


@router.get("/rankers")
def list_rankers(world: TheWorld, page: Page) -> Rankers:
    """Newest first."""
    default = rankers.default_ranker(world) or BUILT_IN_RANKER
    return Rankers(default=default, trainings=tuple(page.of(world.ledger.rankers.all())))


@router.post("/rankers", dependencies=_ADMINS, openapi_extra=FILE_BODY)
async def train(file: Upload, world: TheWorld, caller: Caller) -> Training:
    """Start a `train-reward` run on a preference file, or with no body, on the arena's votes."""
    training = await process(world, rankers.record, file, caller.uid)
    return await run_in_threadpool(rankers.start, world, training.version)


@router.post("/rankers/{version}/resume", dependencies=_ADMINS)
def resume(version: Annotated[int, Path(ge=1, lt=2**31)], world: TheWorld) -> Training:
    return rankers.resume(world, version)


@router.post("/rankers/rollback", dependencies=_ADMINS)
def roll_back(world: TheWorld) -> Training:
    """Go back to the default before this one. Gives the ranker that is no longer promoted."""
    return world.ledger.rankers.roll_back()


@router.put("/probes", dependencies=_ADMINS, openapi_extra=FILE_BODY)
async def use_probes(file: Upload, world: TheWorld) -> ProbeInfo:
    """Score on this file's conversations from now on."""
    return await process(world, _use_file, file)


@router.delete("/probes", dependencies=_ADMINS)
def use_built_in_probes(world: TheWorld) -> ProbeInfo:
    return _use(world, None)


@router.post("/rescore", dependencies=_ADMINS)
def rescore(world: TheWorld) -> scoring.Rescoring:
    """Start a `score` run for each submission whose score is by another classifier or probes."""
    return scoring.rescore(world)


def _use_file(world: TheWorld, content: bytes, name: str) -> ProbeInfo:
    return _use(world, ProbeSet.read(content, name))


def _use(world: TheWorld, probes: ProbeSet | None) -> ProbeInfo:
    world.ledger.scoring.use_probes(probes)
    used = world.ledger.scoring.probe_set()
    return ProbeInfo(version=used.version, conversations=len(used.probes))
