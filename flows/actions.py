"""What a developer can do to submissions. The API and the `submit` flow both come here."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from domain.blend import BlendSpec
from domain.errors import Conflict, Forbidden, InvalidInput, PaddockError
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


def record(
    world: World, spec: AnySpec, developer: Developer, once: str | None = None
) -> Submission:
    revision, most = None, world.settings.max_live_submissions
    if not isinstance(spec, BlendSpec):
        with suppress(PaddockError):  # Inspection will say what is wrong with the repo.
            access = Access(token=spec.hf_auth_token, admin=developer.admin)
            revision = world.hub.pin(spec.model_repo, spec.revision, access)
    return world.ledger.submissions.create(spec, developer, revision, once=once, most_live=most)


def submit(
    world: World, spec: AnySpec, developer: Developer, once: str | None = None
) -> Submission:
    """A developer's calls with the same `once` make one submission."""
    submission = record(world, validate(world, spec, developer), developer, once)
    _tell_prefect(world, submission, partial(dispatch.announce, submission))
    return submission


def resubmit(
    world: World,
    old: Submission,
    overrides: Mapping[str, Any],
    developer: Developer,
    once: str | None = None,
) -> Submission:
    """A new submission from an old one's spec. A private repo needs its token again."""
    spec = old.spec
    if isinstance(spec, BlendSpec):
        fields = spec.model_dump() | dict(overrides)
        kept = {name: value for name, value in fields.items() if value is not None}
        return submit(world, type(spec).parse(kept), developer, once)
    if old.plan and isinstance(overrides.get("formatter"), dict):  # Change what a preset became.
        spec = spec.model_copy(update={"formatter": old.single.plan.formatter})
    return submit(world, spec.with_overrides(overrides), developer, once)


def change_status(world: World, old: Submission, status: Status, actor: str) -> Submission:
    """Deactivate, redeploy or tear down. Asking again restarts work that was lost or failed."""
    if old.status is status:
        runs = {run.flow: run.outcome for run in world.ledger.journal.runs(old.id)}
        stalled = (Outcome.QUEUED, Outcome.FAILED)
        start_again(world, old, [flow for flow in old.due if runs.get(flow) in stalled])
        return old
    if (old.status, status) == (Status.INACTIVE, Status.PENDING):
        _check_floor(world, old)
    submission = world.ledger.submissions.transition(
        old.id, status, actor, "on request", most_live=world.settings.max_live_submissions
    )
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
    """Start the flows that follow from the status that the submission has just entered."""
    start_queued(world, submission, submission.due)


def start_again(
    world: World, submission: Submission, flows: Sequence[str], after_running: bool = False
) -> None:
    """A run that is queued serves the request. So does a running one, unless `after_running`."""
    for flow in flows:
        world.ledger.journal.queue_run(submission.id, flow, after_running)
    start_queued(world, submission, flows)


def start_queued(world: World, submission: Submission, flows: Sequence[str]) -> None:
    def start(flow: str) -> None:
        run = world.ledger.journal.run(submission.id, flow)
        if run and run.outcome is Outcome.QUEUED:
            dispatch.start_queued(submission, run)

    for flow in flows:
        _tell_prefect(world, submission, partial(start, flow))


def _check_floor(world: World, submission: Submission) -> None:
    floor = world.settings.friendly_floor
    if share := submission.share_below(floor, world.ledger.scoring.method()):
        raise Conflict(
            f"{submission.id} has the family-friendly score {share}, below the floor of {floor:g}.",
            "Change its model, prompt or parameters, and resubmit it.",
        )


def _check_gpu_class(world: World, name: str) -> None:
    if name not in world.settings.gpu_classes:
        hint = suggest(name, world.settings.gpu_classes)
        raise InvalidInput(f"gpu: unknown GPU class {name!r} ({hint}).")


def _tell_prefect(world: World, submission: Submission, tell: Callable[[], object]) -> None:
    def failed(error: PaddockError) -> None:
        entry = f"{error} The work is queued, and starts when Prefect takes it."
        world.ledger.journal.write([submission.id], "WARNING", entry)

    dispatch.in_background(tell, failed)
