"""What a developer can do with submissions. The API and the `submit` flow both call these."""

from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from typing import Any

from domain.deployment.endpoint_address import MASK
from domain.deployment.engines import check_engine_supports
from domain.deployment.source import Access
from domain.errors import Conflict, Forbidden, InvalidInput, PaddockError
from domain.submission.blend import BlendSpec
from domain.submission.endpoint import EndpointSpec
from domain.submission.lifecycle import Status
from domain.submission.plan import BlendPlan, Plan
from domain.submission.spec import Spec, is_folder
from domain.submission.submission import AnySpec, Developer, Outcome, Submission
from domain.values import suggest
from services.context import Context
from services.runs import dispatch
from services.runs.subjects import SubmissionSubject, queue_and_start, start_due_flows
from services.submissions.engine_checks import check_planned

_GIVE_KEY = "Give api_key too, or null if the server needs none."


def validate(context: Context, spec: AnySpec, developer: Developer) -> AnySpec:
    """The checks that depend on the developer or on the settings."""
    if isinstance(spec, EndpointSpec):
        _require_admin(developer)
        if MASK in spec.url:
            raise InvalidInput(f"url: {MASK} stands for a secret.", "Give the whole URL as url.")
        return spec
    for field in ("model_repo", "base_repo", "reward_repo"):
        if is_folder(getattr(spec, field, None) or "") and not developer.admin:
            raise Forbidden(f"{field}: only an admin may submit a folder.", "Push it to the Hub.")
    if isinstance(spec, BlendSpec):
        return _with_checked_members(context, spec, developer)
    if spec.gpu_class:
        _check_gpu_class(context, spec.gpu_class)
    check_engine_supports(context.settings.engine, spec.generation_params)
    return spec


def record(
    context: Context, spec: AnySpec, developer: Developer, idempotency_key: str | None = None
) -> Submission:
    """Store a new submission, pinned to the repo's current commit."""
    revision = None
    if isinstance(spec, Spec):
        access = Access(token=spec.hf_auth_token, admin=developer.admin)
        with suppress(PaddockError):  # The `inspect` stage reports what is wrong with the repo.
            revision = context.hub.pin(spec.model_repo, spec.revision, access)
    return context.ledger.submissions.create(
        spec,
        developer,
        revision,
        idempotency_key=idempotency_key,
        max_live=context.settings.max_live_submissions,
    )


def submit(
    context: Context, spec: AnySpec, developer: Developer, idempotency_key: str | None = None
) -> Submission:
    """A developer's calls with the same `idempotency_key` make one submission."""
    submission = record(context, validate(context, spec, developer), developer, idempotency_key)
    subject = SubmissionSubject(context, "deploy", submission)
    subject.call_prefect(partial(dispatch.emit_created, submission.id))
    return submission


def resubmit(
    context: Context,
    old: Submission,
    overrides: Mapping[str, Any],
    developer: Developer,
    idempotency_key: str | None = None,
) -> Submission:
    """Make a new submission from an old one's spec. A private repo needs its token again."""
    spec = old.spec
    if isinstance(spec, EndpointSpec):
        _require_admin(developer)
        fields = _kept_address(context, old, overrides) | dict(overrides)
        return submit(context, spec.with_overrides(fields), developer, idempotency_key)
    if isinstance(spec, BlendSpec):
        fields = spec.model_dump() | dict(overrides)
        kept = {name: value for name, value in fields.items() if value is not None}
        return submit(context, type(spec).parse(kept), developer, idempotency_key)
    if old.plan and isinstance(overrides.get("formatter"), dict):
        # The overrides apply to the templates that a preset was resolved to.
        spec = spec.model_copy(update={"formatter": old.single.plan.formatter})
    return submit(context, spec.with_overrides(overrides), developer, idempotency_key)


def change_status(context: Context, old: Submission, status: Status, actor: str) -> Submission:
    """Deactivate, redeploy or tear down. Asking again restarts work that was lost or failed."""
    if old.status is status:
        outcomes = {run.flow: run.outcome for run in context.ledger.runs.latest(old.id)}
        stalled = (Outcome.QUEUED, Outcome.FAILED)
        flows = [flow for flow in old.due_flows if outcomes.get(flow) in stalled]
        queue_and_start(context, old, flows)
        return old
    if old.status is Status.INACTIVE and status is Status.PENDING:
        _check_floor(context, old)
        _check_engine(context, old)
    submission = context.ledger.submissions.transition(
        old.id, status, actor, "on request", max_live=context.settings.max_live_submissions
    )
    start_due_flows(context, submission)
    return submission


def evaluate(context: Context, submission: Submission) -> None:
    """Add samples to the score, and profile unless an undisturbed profile exists.

    This includes the evaluations that the spec skips.
    """
    submission.require_deployed()
    queue_and_start(context, submission, submission.possible_evaluations)


def profile_on(context: Context, submission: Submission, gpu_class: str) -> None:
    """Profile on any GPU class, unless an undisturbed profile exists for that class."""
    submission.require_deployed()
    plan = submission.single.plan
    if not context.on_cluster:
        raise Conflict("This platform is one machine, and has no GPU class to choose.")
    _check_gpu_class(context, gpu_class)
    plan.fit_among({gpu_class: context.settings.gpu_classes[gpu_class]})
    queue_and_start(context, submission, [submission.run_name("profile", gpu_class)])


def pin(context: Context, submission: Submission, pinned: bool, actor: str) -> None:
    context.ledger.submissions.update(submission.id, pinned=pinned)
    entry = "Pinned: it will not be retired" if pinned else "Unpinned"
    context.ledger.logs.write([submission.id], "INFO", f"{entry} (by {actor})")


def _with_checked_members(context: Context, spec: BlendSpec, developer: Developer) -> BlendSpec:
    """Replace aliases with ids, so that moving an alias does not change the blend."""
    named: dict[str, str] = {}  # id: the name that was given
    for name in spec.submissions:
        member = context.ledger.submissions.get(name)
        _check_member(member, developer)
        _check_engine(context, member)
        if member.id in named:
            raise InvalidInput(f"submissions: {named[member.id]} and {name} are the same.")
        named[member.id] = name
    return spec.model_copy(update={"submissions": tuple(named)})


def _require_admin(developer: Developer) -> None:
    if not developer.admin:
        raise Forbidden("Only an admin may submit an endpoint.")


def _kept_address(
    context: Context, old: Submission, overrides: Mapping[str, Any]
) -> dict[str, Any]:
    """The URL and key that a resubmitted endpoint inherits. A key never moves to another URL."""
    if old.status in (Status.FAILED, Status.TORNDOWN):
        if "api_key" not in overrides:
            raise InvalidInput(f"{old.id} is {old.status}, so no key is stored for it.", _GIVE_KEY)
        return {}
    address = context.ledger.submissions.address(old)
    if "api_key" in overrides and address.has_key_in_path:
        return {}  # Beside another key, the old one would be stored as an ordinary part of the URL.
    if overrides.get("url", address.url) == address.url:
        return dict(address)
    if address.key and "api_key" not in overrides:
        raise InvalidInput(f"The key of {old.id} is not sent to another URL.", _GIVE_KEY)
    return {}


def _check_member(member: Submission, developer: Developer) -> None:
    developer.require_access(member)
    if member.status is not Status.INACTIVE:  # An inactive submission still has its artifact.
        member.require_deployed()
    if member.is_endpoint:
        raise InvalidInput(
            f"{member.id} is an endpoint.", "Only models that Paddock serves can be blended."
        )
    if member.is_blend:
        raise InvalidInput(f"{member.id} is a blend.", "Name its members instead.")


def _check_engine(context: Context, submission: Submission) -> None:
    if isinstance(submission.plan, Plan):
        check_planned(context, submission.single)
    elif isinstance(submission.plan, BlendPlan):
        for member in submission.plan.members:
            check_planned(context, member)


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
