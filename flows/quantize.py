"""download ∥ quantize ∥ upload, shard by shard → fidelity gate → manifest, written last"""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial

from blocks.host.machine import slot_environment
from domain.deployment.artifact import Manifest
from domain.deployment.resources import State
from domain.deployment.source import Access
from domain.errors import Cancelled, Outage, PaddockError, explain
from domain.submission.lifecycle import Failure, Status
from domain.submission.plan import Part
from flows.support import builds
from flows.support.decorators import SubmissionId, publish, stage, submission_flow
from services.runs.run import Job, current
from services.submissions import build


# Any status: by the time that this starts, it may be wanted only by other submissions.
@submission_flow(acts_on=list(Status))
def quantize(submission_id: SubmissionId) -> None:
    """Build the artifact of a submission's model, for all who wait for it."""
    job = current()
    model = job.submission.single.plan.model
    key = model.artifact
    with job.serving(key, Status.PENDING), job.lock(key, "another build of the artifact"):
        resource = job.ledger.claims.resource(key)
        if resource and resource.state is State.READY:
            job.log(f"{key} exists already.")
            return
        with (
            _reporting_outcome(job, key, resource.build if resource else ""),
            job.heavy_turn(),
            job.own_slot(key, model.facts.quantizer_memory()) as slot,
        ):
            os.environ.update(slot_environment(slot))  # torch has not been loaded yet.
            manifest = convert()
            if manifest.quantization != "none":
                manifest = fidelity_gate(manifest)
            write_manifest(manifest)


@stage("download, quantize, upload")
def convert() -> Manifest:
    job = current()
    context, part = job.context, _part(job)
    workshop = context.build_folder(part.artifact)
    context.store.recover(part.artifact, workshop, job.report)
    if kept := len(list(workshop.glob("*.safetensors"))):
        job.log(f"Resuming with {kept} weight file(s) from an interrupted build.")
    upload = partial(context.store.put, part.artifact)
    draft = build.convert(context.hub, part, _access(job), workshop, upload, job.report)
    job.log(f"Wrote {sum(draft.files.values()) / 1e6:,.0f} MB with the profile {part.quantization}")
    if draft.unquantized_layers:
        job.log(draft.unquantized_warning, "WARNING")
    return draft


@stage("fidelity gate")
def fidelity_gate(draft: Manifest) -> Manifest:
    job = current()
    context, part = job.context, _part(job)
    manifest = build.gate(
        context.hub, part, _access(job), context.build_folder(part.artifact), draft, job.report
    )
    if fidelity := manifest.fidelity:
        job.log(f"Fidelity: {fidelity}")
        publish("fidelity", [fidelity.model_dump()])
        for submission_id in job.audience():
            job.ledger.submissions.update(submission_id, fidelity=fidelity)
        fidelity.check(part.quantization, job.settings.kl_limit(part.quantization))
    return manifest


@stage("write manifest")
def write_manifest(manifest: Manifest) -> None:
    job = current()
    key = job.submission.single.plan.model.artifact
    for source in _part(job).sources:
        job.context.hub.check_unchanged(source)
    job.context.store.commit(key, manifest)
    job.ledger.claims.mark_ready(key)
    shutil.rmtree(job.context.build_folder(key))


def _part(job: Job) -> Part:
    """The model as the first who waits named it: equal content can lie in several repos."""
    return job.ledger.submissions.get(job.audience()[0]).single.plan.model


def _access(job: Job) -> Access:
    return job.ledger.submissions.access(job.ledger.submissions.get(job.audience()[0]))


@contextmanager
def _reporting_outcome(job: Job, key: str, build_id: str) -> Iterator[None]:
    """Tell all who wait for this build. A failure leaves none of its files behind."""
    try:
        yield
    except Cancelled:
        job.ledger.claims.rebuild(key, build_id)  # Whoever wants it next gets a run of their own.
        raise
    except Outage:  # Those who wait start another build.
        raise
    except Exception as error:
        with suppress(PaddockError):  # The store may be the cause. `reconcile` removes them too.
            job.context.remove_artifact(key)
        job.ledger.claims.mark_failed(key, build_id, Failure.of(explain(error), job.flow))
        builds.start_deferred(job.context, key)
        raise
    builds.start_deferred(job.context, key)
