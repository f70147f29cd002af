"""release replica → release artifact and cached source"""

from contextlib import suppress
from typing import Annotated

from pydantic import Field

from domain.errors import Cancelled, Conflict
from domain.lifecycle import Status
from domain.resources import Kind, State
from domain.slots import Occupant
from flows.job import Job, current
from flows.stages import SubmissionId, stage, submission_flow
from flows.world import World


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
    release_artifacts(release_replica(job.ledger.claims.left_by(submission_id)))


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
            job.world.children.stop(key)
    with suppress(Cancelled), job.ledger.locks.hold(key, "a teardown", still_unclaimed):
        still_unclaimed()
        delete(job.world, key)
        claims.forget(key)
        job.log(f"Removed {key}.")


def delete(world: World, key: str) -> None:
    """Call it with the key's lock held."""
    match Kind.of(key):
        case Kind.REPLICA | Kind.PROFILE:
            world.runtime_of(key).stop(key)
            world.ledger.slots.mark(key, Occupant.JOB)
            world.ledger.deaths.forget(key)
        case Kind.ARTIFACT if any(
            t.part and t.part.artifact == key for t in world.ledger.rankers.all()
        ):
            pass  # A trained ranker has no other copy.
        case Kind.ARTIFACT:
            world.remove_artifact(key)
        case Kind.SOURCE:
            world.hub.forget(key)
