"""What a developer can do to submissions. The API and the `submit` flow both come here."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from domain.deployment.source import Access
from domain.errors import Conflict, Forbidden, InvalidInput, PaddockError
from domain.submission.blend import BlendSpec
from domain.submission.lifecycle import Status
from domain.submission.spec import is_folder
from domain.submission.submission import AnySpec, Developer, Outcome, Submission
from domain.values import suggest
from services.context import Context
from services.runs import dispatch

VLLM_TEMPERATURE = 2


def validate(context: Context, spec: AnySpec, developer: Developer) -> AnySpec:
    """The checks that depend on who submits, and where."""
    for field in ("model_repo", "base_repo", "reward_repo"):
        if is_folder(getattr(spec, field, None) or "") and not developer.admin:
            raise Forbidden(f"{field}: only an admin may submit a folder.", "Push it to the Hub.")
    if isinstance(spec, BlendSpec):
        for member in map(context.ledger.submissions.get, spec.submissions):
            developer.require_access(member)
            if member.status is not Status.INACTIVE:  # That one still has its artifact.
                member.require_deployed()
            if member.is_blend:
                raise InvalidInput(f"{member.id} is a blend.", "Name its members instead.")
        return spec
    if spec.gpu_class:
        _check_gpu_class(context, spec.gpu_class)
    if context.settings.engine == "vllm" and spec.generation_params.temperature > VLLM_TEMPERATURE:
        raise InvalidInput(f"generation_params.temperature: vLLM takes at most {VLLM_TEMPERATURE}.")
    return spec


def record(
    context: Context, spec: AnySpec, developer: Developer, idempotency_key: str | None = None
) -> Submission:
    revision, most = None, context.settings.max_live_submissions
    if not isinstance(spec, BlendSpec):
        with suppress(PaddockError):  # Inspection will say what is wrong with the repo.
            access = Access(token=spec.hf_auth_token, admin=developer.admin)
            revision = context.hub.pin(spec.model_repo, spec.revision, access)
    return context.ledger.submissions.create(
        spec, developer, revision, idempotency_key=idempotency_key, max_live=most
    )


def submit(
    context: Context, spec: AnySpec, developer: Developer, idempotency_key: str | None = None
) -> Submission:
    """A developer's calls with the same `idempotency_key` make one submission."""
    submission = record(context, validate(context, spec, developer), developer, idempotency_key)
    _tell_prefect(context, submission, partial(dispatch.announce, submission))
    return submission


def resubmit(
    context: Context,
    old: Submission,
    overrides: Mapping[str, Any],
    developer: Developer,
    idempotency_key: str | None = None,
) -> Submission:
    """A new submission from an old one's spec. A private repo needs its token again."""
    spec = old.spec
    if isinstance(spec, BlendSpec):
        fields = spec.model_dump() | dict(overrides)
        kept = {name: value for name, value in fields.items() if value is not None}
        return submit(context, type(spec).parse(kept), developer, idempotency_key)
    if old.plan and isinstance(overrides.get("formatter"), dict):  # Change what a preset became.
        spec = spec.model_copy(update={"formatter": old.single.plan.formatter})
    return submit(context, spec.with_overrides(overrides), developer, idempotency_key)


def change_status(context: Context, old: Submission, status: Status, actor: str) -> Submission:
    """Deactivate, redeploy or tear down. Asking again restarts work that was lost or failed."""
    if old.status is status:
        runs = {run.flow: run.outcome for run in context.ledger.runs.of(old.id)}
        stalled = (Outcome.QUEUED, Outcome.FAILED)
        start_again(context, old, [flow for flow in old.due_flows if runs.get(flow) in stalled])
        return old
    if (old.status, status) == (Status.INACTIVE, Status.PENDING):
        _check_floor(context, old)
    submission = context.ledger.submissions.transition(
        old.id, status, actor, "on request", max_live=context.settings.max_live_submissions
    )
    start_due(context, submission)
    return submission


def evaluate(context: Context, submission: Submission) -> None:
    """Profile again if there is no sound profile, and add samples to the score."""
    submission.require_deployed()
    start_again(context, submission, submission.due_flows)


def profile_on(context: Context, submission: Submission, gpu_class: str) -> None:
    """Profile it on a GPU class, which need not be its own, unless it has a sound profile there."""
    submission.require_deployed()
    if not context.on_cluster:
        raise Conflict("This platform is one machine, and has no GPU class to choose.")
    _check_gpu_class(context, gpu_class)
    submission.single.plan.fit_among({gpu_class: context.settings.gpu_classes[gpu_class]})
    start_again(context, submission, [submission.run_name("profile", gpu_class)])


def pin(context: Context, submission: Submission, pinned: bool, actor: str) -> None:
    context.ledger.submissions.update(submission.id, pinned=pinned)
    entry = "Pinned, and so never retired" if pinned else "No longer pinned"
    context.ledger.logs.write([submission.id], "INFO", f"{entry} (by {actor})")


def start_due(context: Context, submission: Submission) -> None:
    """Start the flows that follow from the status that the submission has just entered."""
    start_queued(context, submission, submission.due_flows)


def start_again(
    context: Context, submission: Submission, flows: Sequence[str], after_running: bool = False
) -> None:
    """A run that is queued serves the request. So does a running one, unless `after_running`."""
    for flow in flows:
        context.ledger.runs.queue_run(submission.id, flow, after_running)
    start_queued(context, submission, flows)


def start_queued(context: Context, submission: Submission, flows: Sequence[str]) -> None:
    def start(flow: str) -> None:
        run = context.ledger.runs.get(submission.id, flow)
        if run and run.outcome is Outcome.QUEUED:
            dispatch.start_queued(submission, run)

    for flow in flows:
        _tell_prefect(context, submission, partial(start, flow))


def _check_floor(context: Context, submission: Submission) -> None:
    floor = context.settings.friendly_floor
    if share := submission.share_below(floor, context.ledger.scoring.method()):
        raise Conflict(
            f"{submission.id} has the family-friendly score {share}, below the floor of {floor:g}.",
            "Change its model, prompt or parameters, and resubmit it.",
        )


def _check_gpu_class(context: Context, name: str) -> None:
    if name not in context.settings.gpu_classes:
        hint = suggest(name, context.settings.gpu_classes)
        raise InvalidInput(f"gpu: unknown GPU class {name!r} ({hint}).")


def _tell_prefect(context: Context, submission: Submission, tell: Callable[[], object]) -> None:
    def failed(error: PaddockError) -> None:
        entry = f"{error} The work is queued, and starts when Prefect takes it."
        context.ledger.logs.write([submission.id], "WARNING", entry)

    dispatch.in_background(tell, failed)
