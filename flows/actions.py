"""What a developer can do to submissions. The API and the `submit` flow both come here."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from blocks.settings import Settings
from domain.conversation import Conversation, Reply
from domain.errors import Conflict, Forbidden, InvalidInput, PaddockError, ReplicaError, Unavailable
from domain.lifecycle import STARTS, Status
from domain.resources import REPLICA_LOADED
from domain.source import Access
from domain.spec import Spec, is_folder
from domain.submission import Developer, Outcome, Submission
from domain.values import suggest
from flows import dispatch
from flows.world import World


def validate(settings: Settings, spec: Spec, developer: Developer) -> Spec:
    """The checks that depend on who submits, and where."""
    for field, repo in (("model_repo", spec.model_repo), ("reward_repo", spec.reward_repo)):
        if repo and is_folder(repo) and not developer.admin:
            raise Forbidden(f"{field}: only an admin may submit a folder.", "Push it to the Hub.")
    if spec.gpu and spec.gpu not in settings.gpu_classes:
        hint = suggest(spec.gpu, settings.gpu_classes)
        raise InvalidInput(f"gpu: unknown GPU class {spec.gpu!r} ({hint}).")
    return spec


def record(world: World, spec: Spec, developer: Developer) -> Submission:
    revision = None
    with suppress(PaddockError):  # Inspection will say what is wrong with the repo.
        access = Access(token=spec.hf_auth_token, admin=developer.admin)
        revision = world.hub.pin(spec.model_repo, spec.revision, access)
    submission = world.ledger.submissions.create(spec, developer, revision)
    for warning in spec.generation_params.warnings():
        world.ledger.journal.write([submission.id], "WARNING", warning)
    return submission


def submit(world: World, spec: Spec, developer: Developer) -> Submission:
    submission = record(world, validate(world.settings, spec, developer), developer)
    dispatch.announce(submission)
    return submission


def resubmit(
    world: World, old: Submission, overrides: Mapping[str, Any], developer: Developer
) -> Submission:
    """A new submission from an old one's spec. A token stays with the developer who gave it."""
    own = old.developer.uid == developer.uid
    token = world.ledger.submissions.access(old).token if own else None
    spec = old.spec
    if old.plan and isinstance(overrides.get("formatter"), dict):  # Change what a preset became.
        spec = spec.model_copy(update={"formatter": old.plan.formatter})
    return submit(world, spec.with_overrides({"hf_auth_token": token, **overrides}), developer)


def change_status(world: World, old: Submission, status: Status, actor: str) -> Submission:
    """Deactivate, redeploy or tear down. Asking again restarts work that was lost or failed."""
    if old.status is status:
        runs = {run.flow: run.outcome for run in world.ledger.journal.runs(old.id)}
        stalled = (Outcome.QUEUED, Outcome.FAILED)
        _start(world, old, [flow for flow in STARTS[status] if runs.get(flow) in stalled])
        return old
    submission = world.ledger.submissions.transition(old.id, status, actor, "on request")
    with deferring(world, submission):
        dispatch.start_due(submission)
    return submission


def evaluate(world: World, submission: Submission) -> None:
    """Profile again if there is no sound profile, and add samples to the score."""
    _require_deployed(submission)
    _start(world, submission, STARTS[Status.DEPLOYED])


def chat(
    world: World, submission: Submission, conversation: Conversation, seed: int | None
) -> Reply:
    _require_deployed(submission)
    replica = world.replica(submission.planned.replica)
    if replica and replica.health():
        return replica.predict(submission.request(conversation, seed))
    if replica is None:
        _restart_replica(world, submission)
    raise Unavailable(f"The replica of {submission.id} is starting.", "Try again in a moment.")


@contextmanager
def deferring(world: World, submission: Submission) -> Iterator[None]:
    """The ledger already holds what is due, so a Prefect that is down loses nothing."""
    try:
        yield
    except Unavailable as error:
        entry = f"{error.cause} The work will be taken up when the platform next starts."
        world.ledger.journal.write([submission.id], "WARNING", entry)


def _start(world: World, submission: Submission, flows: Sequence[str]) -> None:
    for flow in flows:
        world.ledger.journal.queue_run(submission.id, flow)
        with deferring(world, submission):
            dispatch.start(flow, submission.id)


def _restart_replica(world: World, submission: Submission) -> None:
    key, runtime = submission.planned.replica, world.runtime
    with world.ledger.locks.hold(key, "the replica to start"):
        _require_deployed(world.ledger.submissions.get(submission.id))
        said = runtime.output(key)
        if said and not runtime.address(key) and not any(REPLICA_LOADED in line for line in said):
            runtime.stop(key)  # The next chat tries once more.
            raise ReplicaError(f"The replica ended while it was starting: {said[-1]}")
        if runtime.start(world.replica_spec(submission.planned)):
            entry = "The replica was not running, and has been started for a chat."
            world.ledger.journal.write([submission.id], "INFO", entry)


def _require_deployed(submission: Submission) -> None:
    remedies = {Status.PENDING: "Wait until it is deployed.", Status.INACTIVE: "Redeploy it."}
    if submission.status is not Status.DEPLOYED:
        remedy = remedies.get(submission.status, "Resubmit it.")
        raise Conflict(f"{submission.id} is {submission.status}.", remedy)
