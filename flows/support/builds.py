"""How `deploy` runs wait for the one `quantize` run that builds their artifact."""

import time
from contextlib import ExitStack
from uuid import UUID

from blocks.ledger.claims import Resource
from blocks.ledger.locks import give_up
from domain.deployment.artifact import Manifest
from domain.deployment.resources import State
from domain.errors import Cancelled, Interrupted, NotFound, Outage, PaddockError
from domain.submission.lifecycle import Failure, Status
from flows.support import recovery
from services.context import Context
from services.runs import dispatch
from services.runs.run import Job
from services.submissions import actions

# Half of `deploy`'s concurrency limit, so that a submission which needs no build always starts.
MAX_WAITING = 8


def finished(job: Job, key: str) -> Manifest | None:
    """None while it has yet to be built. Raises if its build has failed."""
    resource = _resource(job, key)
    if resource.failure:
        raise resource.failure.as_error()
    if resource.state is not State.READY:
        return None
    if (manifest := job.context.store.manifest(key)) is None:
        job.ledger.claims.rebuild(key, resource.build)
    return manifest


def await_build(job: Job, key: str) -> Manifest:
    """If too many wait already, this run ends, and another follows the build."""
    runs: dict[str, UUID] = {}

    def keep_building() -> None:
        build = _resource(job, key).build
        if build not in runs:
            runs[build] = dispatch.start("quantize", job.submission, build)
        _check_run(job, key, build, runs[build])

    keep_building()
    with ExitStack() as place:
        try:
            waiters = job.ledger.locks.hold("awaiting builds", "", give_up, max_holders=MAX_WAITING)
            place.enter_context(waiters)
        except Cancelled:
            raise _defer(job, key) from None
        while (manifest := finished(job, key)) is None:
            job.report("waiting for the quantize run")
            time.sleep(0.5)
            keep_building()
    return manifest


def start_deferred(context: Context, key: str) -> None:
    for name in context.ledger.claims.claimants(key, Status.PENDING):
        actions.start_queued(context, context.ledger.submissions.get(name), ["deploy"])


def _defer(job: Job, key: str) -> Cancelled:
    job.log("deploy: many builds are queued, so this run ends, and another follows its build")
    job.requeue()
    if _resource(job, key).state is not State.WANTED:  # The build has just ended.
        start_deferred(job.context, key)
    return Cancelled("Another run follows when the artifact has been built.")


def _resource(job: Job, key: str) -> Resource:
    resource = job.ledger.claims.resource(key)
    if resource is None or resource.state is State.DELETING:
        raise Cancelled("The artifact is no longer wanted.")
    return resource


def _check_run(job: Job, key: str, build: str, run_id: UUID) -> None:
    """Has no effect while it runs, or if it got as far as recording its own outcome."""
    if (cause := _cause_of_end(run_id)) is None:
        return
    if not isinstance(cause, (Interrupted, Outage)):
        job.ledger.claims.mark_failed(key, build, Failure.of(cause, "quantize"))
    elif job.ledger.claims.abandon(key, build):
        raise cause


def _cause_of_end(run_id: UUID) -> PaddockError | None:
    try:
        state = dispatch.read(run_id).state
    except NotFound as error:
        return Interrupted(error.cause)
    return recovery.cause_of(state) if state and state.is_final() else None
