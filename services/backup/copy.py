"""Copies one installation's data into another, for backups, restores and imports."""

from contextlib import suppress
from pathlib import Path

from pydantic import SecretStr

from blocks.downloads import Report
from blocks.host.secret_files import ENCRYPTION_KEY
from blocks.settings import Settings
from blocks.store import Store
from domain.deployment.artifact import Manifest
from domain.deployment.resources import LOCAL_GPU_CLASS
from domain.errors import Conflict, PaddockError, UnusableModel
from domain.submission.lifecycle import Status
from domain.submission.plan import BlendPlan, Plan
from domain.submission.submission import ADMIN
from services.context import Context

LEDGER = "ledger.db"


def context_in(home: Path, settings: Settings, key: SecretStr | None = None) -> Context:
    """A context for the ledger and artifacts in `home`, ignoring database and S3 settings."""
    elsewhere = dict.fromkeys(("database_url", "s3_bucket", "namespace"))
    here = {"home": home, "encryption_key": key}
    return Context.configured(settings.model_copy(update=elsewhere | here))


def copy_installation(old: Context, new: Context, origin: Path, report: Report) -> int:
    """Return the number of submissions. Calling it again resumes an interrupted copy."""
    new.ledger.require_empty()
    if old.ledger.encryption_key != new.ledger.encryption_key:
        raise Conflict(
            "Hub tokens, endpoints' keys and voters' pseudonyms were stored under another key.",
            f"Set encryption_key to the content of {origin / ENCRYPTION_KEY}.",
        )
    submissions = old.ledger.submissions.visible_to(ADMIN)
    plans = {}  # those that move to another GPU class
    for submission in submissions:
        if submission.plan and submission.status not in (Status.FAILED, Status.TORNDOWN):
            placed = _placed(new, submission.id, submission.plan)
            if placed != submission.plan:
                plans[submission.id] = placed
    new.ledger.migrate()
    # The ledger goes last: while it holds no submission, nothing removes unclaimed artifacts.
    copy_artifacts(old.store, new.store, report)
    report("copying the ledger")
    new.ledger.copy_from(old.ledger, plans)
    return len(submissions)


def copy_artifacts(source: Store, target: Store, report: Report) -> None:
    """Copy the finished artifacts that the target lacks. Skip those removed meanwhile."""
    for key in sorted(source.stored()):
        if not target.manifest(key) and (manifest := source.manifest(key)):
            try:
                _copy_artifact(source, target, key, manifest, report)
            except (OSError, PaddockError):
                with suppress(OSError, PaddockError):
                    target.remove(key)
                if source.manifest(key) == manifest:  # Removal deletes the manifest first.
                    raise
                report(f"{key} has been removed meanwhile")


def _copy_artifact(
    source: Store, target: Store, key: str, manifest: Manifest, report: Report
) -> None:
    target.remove(key)  # Remove any partial copy.
    with source.local(source.uri(key), report) as folder:
        for name in manifest.files:
            report(f"copying {key}/{name}")
            target.put(key, folder / name)
    target.commit(key, manifest)


def _placed(context: Context, name: str, plan: Plan | BlendPlan) -> Plan | BlendPlan:
    """Keep the plan's GPU class if the target has it, or else use the smallest that fits."""
    if isinstance(plan, BlendPlan):
        members = (
            m.model_copy(update={"plan": _placed(context, name, m.plan)}) for m in plan.members
        )
        return plan.model_copy(update={"members": tuple(members)})
    if not context.on_cluster:
        return plan.model_copy(update={"gpu_class": LOCAL_GPU_CLASS})
    if plan.gpu_class in context.settings.gpu_classes:
        return plan
    try:
        return plan.model_copy(update={"gpu_class": plan.fit_among(context.settings.gpu_classes)})
    except UnusableModel as error:
        raise Conflict(
            f"{name} fits no GPU class. {error.cause}",
            "Add a larger one to gpu_classes, or tear it down first.",
        ) from None
