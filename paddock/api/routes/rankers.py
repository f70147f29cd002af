"""Routes for the ranker (the reward model) and the family-friendly classifier."""

from typing import Annotated

from fastapi import APIRouter, Depends, Path
from fastapi.concurrency import run_in_threadpool

from domain.evaluation.probes import ProbeSet
from domain.evaluation.reward_training import Training
from domain.formats.file_warnings import FileWarnings
from domain.values import Value
from paddock.api.auth import ContextDep, CurrentDeveloper, require_admin, require_key
from paddock.api.paging import PageDep
from paddock.api.uploads import FILE_BODY, UploadDep, process_upload
from services.context import Context
from services.evaluation import classifier_choice, reward_models
from services.submissions.rankers import default_ranker

router = APIRouter(tags=["rankers and scores"], dependencies=[Depends(require_key)])

_ADMIN_ONLY = [Depends(require_admin)]


class Rankers(Value):
    default: str  # for new submissions
    trainings: tuple[Training, ...]


class ProbeInfo(Value):
    version: str
    conversations: int
    warnings: tuple[str, ...] = ()


class StartedTraining(Training):
    warnings: tuple[str, ...]


@router.get("/rankers")
def list_rankers(context: ContextDep, page: PageDep) -> Rankers:
    """List the ranker training runs, newest first, and the default ranker."""
    trainings = page.slice(context.ledger.rankers.all())
    return Rankers(default=default_ranker(context), trainings=tuple(trainings))


@router.post("/rankers", dependencies=_ADMIN_ONLY, openapi_extra=FILE_BODY)
async def train(
    file: UploadDep, context: ContextDep, caller: CurrentDeveloper, kept: bool = False
) -> StartedTraining:
    """Train a ranker on a preference file, or on the arena's votes if none is sent. Admins only.

    `kept` adds the pairs of kept and discarded replies from chats with the model `arena`.
    """
    queued, warnings = await process_upload(context, reward_models.record, file, caller.uid, kept)
    training = await run_in_threadpool(reward_models.start, context, queued.version)
    return StartedTraining(**dict(training), warnings=tuple(warnings))


@router.post("/rankers/{version}/resume", dependencies=_ADMIN_ONLY)
def resume(version: Annotated[int, Path(ge=1, lt=2**31)], context: ContextDep) -> Training:
    """Resume a failed training run. Admins only."""
    return reward_models.resume(context, version)


@router.post("/rankers/rollback", dependencies=_ADMIN_ONLY)
def roll_back(context: ContextDep) -> Training:
    """Restore the previous default ranker, and return the one that was demoted. Admins only."""
    return context.ledger.rankers.roll_back()


@router.put("/probes", dependencies=_ADMIN_ONLY, openapi_extra=FILE_BODY)
async def use_probes(file: UploadDep, context: ContextDep) -> ProbeInfo:
    """Use this file's conversations for family-friendly scoring from now on. Admins only."""
    return await process_upload(context, _set_probes_from_file, file)


@router.delete("/probes", dependencies=_ADMIN_ONLY)
def use_built_in_probes(context: ContextDep) -> ProbeInfo:
    """Go back to the built-in conversations for family-friendly scoring. Admins only."""
    return _set_probes(context, None)


@router.post("/rescore", dependencies=_ADMIN_ONLY)
def rescore(context: ContextDep) -> classifier_choice.Rescoring:
    """Rescore every submission that was scored with another classifier or probes. Admins only."""
    return classifier_choice.rescore(context)


def _set_probes_from_file(context: Context, content: bytes, name: str) -> ProbeInfo:
    warnings = FileWarnings(name)
    info = _set_probes(context, ProbeSet.read(content, name, warnings))
    return info.model_copy(update={"warnings": tuple(warnings.lines())})


def _set_probes(context: Context, probes: ProbeSet | None) -> ProbeInfo:
    context.ledger.scoring.use_probes(probes)
    used = context.ledger.scoring.probe_set()
    return ProbeInfo(version=used.version, conversations=len(used.probes))
