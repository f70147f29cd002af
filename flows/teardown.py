"""release replica → release artifact and cached source"""

from contextlib import suppress
from typing import Annotated

from pydantic import Field

from domain.deployment.gpu_slots import Occupant
from domain.deployment.resources import Kind, State
from domain.errors import Cancelled, Conflict
from domain.submission.lifecycle import Status
from flows.support.decorators import SubmissionId, stage, submission_flow
from services.context import Context
from services.runs.run import Job, current


@submission_flow(acts_on=list(Status))
def teardown(
    submission_id: SubmissionId,
    only_leftovers: Annotated[
        bool, Field(description="Keep the status, and only remove what it has released.")
    ] = False,
) -> None:
    """Tear a submission down, and remove all that no other submission claims."""
    job = current()
    job.never_cancel()
    if not only_leftovers:
        mark_torndown()
    release_artifacts(release_replica(job.ledger.claims.released_by(submission_id)))


@stage("mark torndown")
def mark_torndown() -> None:
    job = current()
    with suppress(Conflict):  # It is already.
        job.ledger.submissions.transition(job.submission.id, Status.TORNDOWN, "teardown", "by hand")
    job.begin()  # The change queued a teardown, and this is it.


@stage("release replica")
def release_replica(keys: list[str]) -> list[str]:
    """Gives the keys that are left."""
    running = [key for key in keys if Kind.of(key) in (Kind.REPLICA, Kind.PROFILE)]
    for key in running:
        _remove(current(), key)
    return [key for key in keys if key not in running]


@stage("release artifact and source")
def release_artifacts(keys: list[str]) -> None:
    for key in keys:
        _remove(current(), key)


def _remove(job: Job, key: str) -> None:
    """Wait for a builder to notice that it is unwanted, unless someone claims the key again."""
    claims = job.ledger.claims

    def still_unclaimed(ahead: str = "") -> None:
        job.report(f"waiting for the work on {key} to stop")
        resource = claims.resource(key)
        if resource is None or resource.state is not State.DELETING:
            raise Cancelled(f"{key} is claimed again.")

    if Kind.of(key) is Kind.PROFILE:  # Ends a sweep now, not after its requests.
        with suppress(Cancelled):
            still_unclaimed()
            job.context.child_runtime.stop(key)
    with suppress(Cancelled), job.ledger.locks.hold(key, "a teardown", still_unclaimed):
        still_unclaimed()
        delete(job.context, key)
        claims.forget(key)
        job.log(f"Removed {key}.")


def delete(context: Context, key: str) -> None:
    """Call it with the key's lock held."""
    match Kind.of(key):
        case Kind.REPLICA | Kind.PROFILE:
            context.runtime_of(key).stop(key)
            context.ledger.slots.mark(key, Occupant.JOB)
            context.ledger.crashes.forget(key)
        case Kind.ARTIFACT if any(
            t.part and t.part.artifact == key for t in context.ledger.rankers.all()
        ):
            pass  # A trained ranker has no other copy.
        case Kind.ARTIFACT:
            context.remove_artifact(key)
        case Kind.SOURCE:
            context.hub.forget(key)
