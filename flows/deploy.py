"""inspect → quantize → template → start replica → wait ready → stress check → mark deployed"""

import time

from blocks.hub_errors import blame_setting
from domain.deployment.artifact import Manifest
from domain.deployment.latency import StressCheck
from domain.deployment.resources import ReplicaSpec
from domain.errors import Interrupted, PaddockError, ReplicaError
from domain.evaluation.probes import probes
from domain.submission.lifecycle import Status
from domain.submission.plan import BlendPlan, Part, Plan
from domain.submission.spec import Spec
from domain.submission.submission import Submission
from flows.support import builds
from flows.support.decorators import SubmissionId, publish, stage, submission_flow
from flows.support.replica_tasks import awake
from services.runs.run import current
from services.serving.chat import reply
from services.serving.replicas import Replicas
from services.submissions import actions
from services.submissions.blends import adopt, plan_blend
from services.submissions.build import store_unchanged
from services.submissions.planning import make_plan, ranker_setting

STRESS_REQUESTS = 5


@submission_flow(acts_on=[Status.PENDING])
def deploy(submission_id: SubmissionId) -> None:
    """Take a pending submission to deployed."""
    plan = inspect_source()
    artifact = ensure_artifact(plan) if isinstance(plan, Plan) else adopt_members(plan)
    ranker = ensure_ranker(plan) if plan.ranker else None
    with awake(render_replicas(artifact, ranker)) as replicas:
        check = stress_check(replicas)
    start_evaluations(mark_deployed(check))


@stage("inspect")
def inspect_source() -> Plan | BlendPlan:
    job = current()
    spec, plan = job.submission.spec, job.submission.plan
    plan = plan or (make_plan(job, spec) if isinstance(spec, Spec) else plan_blend(job, spec))
    revision = plan.model.source.revision if isinstance(plan, Plan) else None
    job.ledger.submissions.update(job.submission.id, plan=plan, revision=revision)
    job.submission = job.submission.model_copy(update={"plan": plan})
    return plan


@stage("quantize")
def ensure_artifact(plan: Plan) -> Manifest:
    """Wait for the one `quantize` run that builds the artifact for all its claimants."""
    job, key = current(), plan.model.artifact
    job.ledger.claims.claim(job.submission, key)
    if manifest := builds.finished(job, key):
        job.log(f"Reusing {key}: nothing to download or quantize.")
    else:
        manifest = builds.await_build(job, key)
    job.ledger.submissions.update(job.submission.id, fidelity=manifest.fidelity)
    return manifest


@stage("adopt members")
def adopt_members(plan: BlendPlan) -> BlendPlan:
    adopt(current(), plan)
    return plan.model_copy()


@stage("store ranker")
def ensure_ranker(plan: Plan | BlendPlan) -> Part | None:
    if ranker := plan.ranker:
        job = current()
        job.ledger.claims.claim(job.submission, ranker.artifact)
        with job.lock(ranker.artifact, "the ranker to be stored"):
            job.audience()
            if not job.context.store.manifest(ranker.artifact):
                with blame_setting(ranker_setting(job)):
                    store_unchanged(job, ranker)
            job.ledger.claims.mark_ready(ranker.artifact)
    return ranker


@stage("template")
def render_replicas(*stored: object) -> list[ReplicaSpec]:
    """`stored` only tells Prefect's graph what this follows."""
    job = current()
    return [job.context.replica_spec(serving) for serving in job.submission.planned.replicas]


@stage("stress check")
def stress_check(replicas: Replicas) -> StressCheck:
    job = current()
    chats = [probe.conversation for probe in probes() if not probe.provoking][:STRESS_REQUESTS]
    latencies, errors = [], []
    for number, conversation in enumerate(chats, start=1):
        job.report(f"request {number} of {len(chats)}")
        began = time.perf_counter()
        try:
            reply(replicas, job.submission, conversation)
        except Interrupted:
            raise
        except PaddockError as error:
            job.audience()
            errors.append(error)
            job.log(f"Request {number} failed: {error}", "WARNING")
        else:
            latencies.append(time.perf_counter() - began)
            job.log(f"Request {number} took {latencies[-1]:.3f} s")
    job.log(f"{len(errors)} of {len(chats)} requests failed")
    if errors:
        raise ReplicaError(errors[0].cause, errors[0].remedy or "See the log, and resubmit.")

    check = StressCheck.of(latencies)
    job.log(f"Latency: {check}")
    publish("stress-check", [{"percentile": r, "seconds": s} for r, s in check.percentiles.items()])
    return check


@stage("mark deployed")
def mark_deployed(check: StressCheck) -> Submission:
    job = current()
    submissions, pending = job.ledger.submissions, job.submission
    for serving in pending.planned.replicas:
        job.ledger.claims.mark_ready(serving.key)
    submissions.update(pending.id, stress_check=check)
    job.submission = submissions.transition(
        pending.id, Status.DEPLOYED, "deploy", "passed the stress check", attempt=pending.attempt
    )
    return job.submission


@stage("start profile and score", always=True)  # They are queued, and only a run can drop them.
def start_evaluations(submission: Submission) -> None:
    actions.start_due(current().context, submission)
