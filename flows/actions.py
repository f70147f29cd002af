"""What a developer can do to submissions. The API and the `submit` flow both come here."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from domain.blend import BlendSpec
from domain.errors import Conflict, Forbidden, InvalidInput, PaddockError, Unavailable
from domain.lifecycle import Status
from domain.source import Access
from domain.spec import is_folder
from domain.submission import AnySpec, Developer, Outcome, Submission
from domain.values import suggest
from flows import dispatch
from flows.world import World

VLLM_TEMPERATURE = 2


def validate(world: World, spec: AnySpec, developer: Developer) -> AnySpec:
    """The checks that depend on who submits, and where."""
    for field in ("model_repo", "base_repo", "reward_repo"):
        if is_folder(getattr(spec, field, None) or "") and not developer.admin:
            raise Forbidden(f"{field}: only an admin may submit a folder.", "Push it to the Hub.")
    if isinstance(spec, BlendSpec):
        for member in map(world.ledger.submissions.get, spec.submissions):
            developer.require_own(member)
            if member.status is not Status.INACTIVE:  # That one still has its artifact.
                member.require_deployed()
            if member.is_blend:
                raise InvalidInput(f"{member.id} is a blend.", "Name its members instead.")
        return spec
    if spec.gpu_class:
        _check_gpu_class(world, spec.gpu_class)
    if world.settings.engine == "vllm" and spec.generation_params.temperature > VLLM_TEMPERATURE:
        raise InvalidInput(f"generation_params.temperature: vLLM takes at most {VLLM_TEMPERATURE}.")
    return spec


def record(world: World, spec: AnySpec, developer: Developer) -> Submission:
    if isinstance(spec, BlendSpec):
        return world.ledger.submissions.create(spec, developer)
    revision = None
    with suppress(PaddockError):  # Inspection will say what is wrong with the repo.
        access = Access(token=spec.hf_auth_token, admin=developer.admin)
        revision = world.hub.pin(spec.model_repo, spec.revision, access)
    submission = world.ledger.submissions.create(spec, developer, revision)
    for warning in spec.generation_params.warnings():
        world.ledger.journal.write([submission.id], "WARNING", warning)
    return submission


def submit(world: World, spec: AnySpec, developer: Developer) -> Submission:
    submission = record(world, validate(world, spec, developer), developer)
    dispatch.announce(submission)
    return submission


def resubmit(
    world: World, old: Submission, overrides: Mapping[str, Any], developer: Developer
) -> Submission:
    """A new submission from an old one's spec. A token stays with the developer who gave it."""
    own = old.developer.uid == developer.uid
    token = world.ledger.submissions.access(old).token if own else None
    spec = old.spec
    if isinstance(spec, BlendSpec):
        fields = spec.model_dump() | ({"hf_auth_token": token} if token else {}) | dict(overrides)
        kept = {name: value for name, value in fields.items() if value is not None}
        return submit(world, type(spec).parse(kept), developer)
    if old.plan and isinstance(overrides.get("formatter"), dict):  # Change what a preset became.
        spec = spec.model_copy(update={"formatter": old.single.plan.formatter})
    return submit(world, spec.with_overrides({"hf_auth_token": token, **overrides}), developer)


def change_status(world: World, old: Submission, status: Status, actor: str) -> Submission:
    """Deactivate, redeploy or tear down. Asking again restarts work that was lost or failed."""
    if old.status is status:
        runs = {run.flow: run.outcome for run in world.ledger.journal.runs(old.id)}
        stalled = (Outcome.QUEUED, Outcome.FAILED)
        start_again(world, old, [flow for flow in old.due if runs.get(flow) in stalled])
        return old
    submission = world.ledger.submissions.transition(old.id, status, actor, "on request")
    start_due(world, submission)
    return submission


def evaluate(world: World, submission: Submission) -> None:
    """Profile again if there is no sound profile, and add samples to the score."""
    submission.require_deployed()
    start_again(world, submission, submission.due)


def profile_on(world: World, submission: Submission, gpu_class: str) -> None:
    """Profile it on a GPU class, which need not be its own, unless it has a sound profile there."""
    submission.require_deployed()
    if not world.on_cluster:
        raise Conflict("This platform is one machine, and has no GPU class to choose.")
    _check_gpu_class(world, gpu_class)
    submission.single.plan.fit_among({gpu_class: world.settings.gpu_classes[gpu_class]})
    start_again(world, submission, [submission.run_name("profile", gpu_class)])


def pin(world: World, submission: Submission, pinned: bool, actor: str) -> None:
    world.ledger.submissions.note(submission.id, pinned=pinned)
    entry = "Pinned, and so never retired" if pinned else "No longer pinned"
    world.ledger.journal.write([submission.id], "INFO", f"{entry} (by {actor})")


def start_due(world: World, submission: Submission) -> None:
    with _deferring(world, submission):
        dispatch.start_due(submission)


def _check_gpu_class(world: World, name: str) -> None:
    if name not in world.settings.gpu_classes:
        hint = suggest(name, world.settings.gpu_classes)
        raise InvalidInput(f"gpu: unknown GPU class {name!r} ({hint}).")


@contextmanager
def _deferring(world: World, submission: Submission) -> Iterator[None]:
    """The ledger already holds what is due, so a Prefect that is down loses nothing."""
    try:
        yield
    except Unavailable as error:
        entry = f"{error.cause} The work will be taken up when the platform next starts."
        world.ledger.journal.write([submission.id], "WARNING", entry)


def start_again(world: World, submission: Submission, flows: Sequence[str]) -> None:
    for flow in flows:
        world.ledger.journal.queue_run(submission.id, flow)
        with _deferring(world, submission):
            dispatch.start(flow, submission)
