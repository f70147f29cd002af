"""How `deploy` runs wait for the one `quantize` run that builds their shared artifact."""

import time
from contextlib import ExitStack
from datetime import UTC, datetime
from uuid import UUID

from blocks.ledger.claims import Resource
from blocks.ledger.locks import give_up
from domain.deployment.artifact import Manifest
from domain.deployment.resources import State
from domain.errors import Cancelled, Interrupted, NotFound, Outage, PaddockError
from domain.submission.lifecycle import Failure, Status
from domain.submission.submission import Outcome, Submission
from flows.support import recovery
from services.context import Context
from services.runs import dispatch
from services.runs.run import ActiveRun
from services.runs.subjects import SubmissionSubject

# Half of `deploy`'s concurrency limit, so that a submission that needs no build can always start.
MAX_WAITING = 8
POLL_SECONDS = 0.5


def finished_build(context: Context, key: str) -> Manifest | None:
    """The artifact's manifest, or None if it has yet to be built. Raises if its build failed."""
    resource = _resource(context, key)
    if resource.failure:
        raise resource.failure.as_error()
    if resource.state is not State.READY:
        return None
    manifest = context.store.manifest(key)
    if manifest is None:
        context.ledger.claims.rebuild(key, resource.build)
    return manifest


def await_build(run: ActiveRun, submission: Submission) -> Manifest:
    """Start the build and wait for it. If too many runs are waiting, defer this run instead."""
    context = run.context
    key = submission.single.plan.model.artifact
    request = SubmissionSubject(context, "quantize", submission).request
    quantize_runs: dict[str, UUID] = {}  # by build id

    def ensure_building() -> None:
        build = _resource(context, key).build
        if build not in quantize_runs:
            # Not a subflow: it must outlive this run if other submissions wait for it.
            quantize_runs[build] = dispatch.start(request, idempotency_key=build)
            dispatch.publish_link(quantize_runs[build], "Open the quantize run")
        _check_quantize_run(context, key, build, quantize_runs[build])

    ensure_building()
    with ExitStack() as waiting:
        try:
            waiting.enter_context(
                run.ledger.locks.hold("awaiting builds", "", give_up, max_holders=MAX_WAITING)
            )
        except Cancelled:
            raise _defer(run, key) from None
        while (manifest := finished_build(context, key)) is None:
            run.report("waiting for the quantize run")
            time.sleep(POLL_SECONDS)
            ensure_building()
    return manifest


def start_deferred(context: Context, key: str) -> None:
    """Start the `deploy` runs that were deferred until this artifact's build had ended."""
    for submission_id in context.ledger.claims.claimants(key, Status.PENDING):
        SubmissionSubject.load(context, "deploy", submission_id).start_if_queued()


def _defer(run: ActiveRun, key: str) -> Cancelled:
    """Put the run back into the ledger's queue. The caller must raise the returned error."""
    run.log("deploy: deferred until the build ends, because many builds are queued")
    state = run.ledger.runs.of_submission(run.submission.id, run.flow)
    latest = state.get()
    if latest and latest.outcome is Outcome.RUNNING:
        state.requeue(latest, run.id, datetime.now(UTC), latest.restarts)
    if _resource(run.context, key).state is not State.WANTED:  # The build has just ended.
        start_deferred(run.context, key)
    return Cancelled("Deferred: a new run starts when the artifact has been built.")


def _resource(context: Context, key: str) -> Resource:
    resource = context.ledger.claims.resource(key)
    if resource is None or resource.state is State.DELETING:
        raise Cancelled("No submission needs the artifact any more.")
    return resource


def _check_quantize_run(context: Context, key: str, build: str, run_id: UUID) -> None:
    """Handle a `quantize` run that ended without recording its build's outcome."""
    cause = _cause_of_end(run_id)
    if cause is None:
        return
    if not isinstance(cause, (Interrupted, Outage)):
        context.ledger.claims.mark_failed(key, build, Failure.of(cause, "quantize"))
    elif context.ledger.claims.abandon(key, build):
        raise cause


def _cause_of_end(run_id: UUID) -> PaddockError | None:
    try:
        state = dispatch.read(run_id).state
    except NotFound as error:
        return Interrupted(error.cause)
    return recovery.cause_of(state) if state and state.is_final() else None
