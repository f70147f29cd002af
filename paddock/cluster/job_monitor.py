"""Sees a flow run through its pod, and says in the ledger what the pod itself cannot.

A GPU pod cannot be scheduled until a replica has given way. So its slot is taken here, before its
Job exists, and the flow joins that slot from inside.
"""

import logging
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from itertools import count
from typing import Any, TypeVar
from uuid import UUID

from prefect import Flow, get_client
from prefect.client.schemas import State
from prefect.flows import load_flow_from_entrypoint
from prefect.states import Cancelled as CancelledState
from prefect.states import Completed

from blocks.kubernetes import jobs
from blocks.kubernetes.pods import diagnose
from domain.deployment.resources import Problem
from domain.errors import Cancelled, NotFound, PaddockError, Unavailable, explain
from domain.submission.lifecycle import Status
from domain.submission.submission import Outcome
from flows.profile import claim_profile, reuse_profile
from flows.support import recovery
from services.context import Context
from services.runs import dispatch
from services.runs.deployments import needs_gpu
from services.runs.run import Job, slot_of_run
from services.serving import replicas

POLL_SECONDS = 1
NO_JOB = "none:"  # as a run's infrastructure id
NO_POD = Problem(
    cause="Its Job has made no pod.",
    remedy="`kubectl describe job` says why, such as a quota or an admission rule.",
    permanent=False,
)

T = TypeVar("T")

log = logging.getLogger(__name__)


class Escort:
    def __init__(self, context: Context, run_id: UUID) -> None:
        self._context, self._namespace = context, str(context.settings.namespace)
        self._run = run = dispatch.read(run_id)
        with get_client(sync_client=True) as client:
            assert run.deployment_id
            entrypoint = client.read_deployment(run.deployment_id).entrypoint
        self._flow: Flow[..., Any] = load_flow_from_entrypoint(str(entrypoint))
        self._pool = str(run.work_pool_name)
        self._job_name = (run.infrastructure_pid or "").rpartition(":")[2]
        self._told: set[str] = set()

    def accompany(self, create_job: Callable[[], str] | None = None) -> None:
        """Without `create_job`, the run has its Job from an earlier worker."""
        try:
            _patiently(lambda: self._see_through(create_job))
        except Cancelled:
            _patiently(self._withdraw)
        except Exception as error:
            cause = explain(error)
            _patiently(lambda: self._fail(cause))

    def _see_through(self, create_job: Callable[[], str] | None) -> None:
        """After an outage it starts over, and keeps its Job."""
        with ExitStack() as held:
            if self._flow.name == "profile" and (job := self._job()):
                self._tell(None)
                # Or several would each take a GPU, only to wait for the one that measures.
                purpose, turn = "a profile of the same replica", f"pod for {claim_profile(job)}"
                held.enter_context(job.ledger.locks.hold(turn, purpose, self._waiting))
                if not (self._job_name or self._run.parameters.get("remeasure")) and reuse_profile(
                    job
                ):
                    job.begin()
                    job.ledger.runs.end_run(str(self._run.id), Outcome.COMPLETED, None)
                    self._end(Completed(message="Reused a profile, without a GPU."))
                    return
            if needs_gpu(self._flow.name):
                want = slot_of_run(str(self._run.id), self._flow.name, self._pool)
                held.enter_context(replicas.slot(self._context, want, self._waiting))
            if create_job:
                self._job_name = self._job_name or create_job().rpartition(":")[2]
                _patiently(self._name_the_job)
            _patiently(self._await_start)
            _patiently(self._await_end)

    def _await_start(self) -> None:
        timeout = self._context.settings.pod_start_timeout
        deadline, problem = time.monotonic() + timeout, None
        while time.monotonic() < deadline:
            pod = jobs.pod_of(self._namespace, self._job_name)
            if pod["status"]["phase"] != "Pending" if pod else self._is_over():
                return
            problem = diagnose(pod) if pod else NO_POD
            if problem and problem.permanent:
                raise problem.as_error(PaddockError)
            self._tell(problem.cause if pod and problem else None)
            time.sleep(POLL_SECONDS)
        late = f"Its pod had not started after {timeout:g} s."
        if problem:
            raise PaddockError(f"{late} {problem.cause}", problem.remedy)
        raise PaddockError(late, "For a slow registry, raise the setting pod_start_timeout.")

    def _await_end(self) -> None:
        polls = count(1)
        while pod := jobs.pod_of(self._namespace, self._job_name):
            if pod["status"]["phase"] in ("Succeeded", "Failed"):
                break
            if next(polls) % 15 == 0 and self._is_buried():  # It is frozen, or its node is gone.
                jobs.delete_job(self._namespace, self._job_name)
                return
            time.sleep(POLL_SECONDS)
        if not (self._is_over() or self._is_buried()):
            problem = diagnose(pod) if pod else None
            raise problem.as_error(PaddockError) if problem else recovery.killed()

    def _is_buried(self) -> bool:
        return dispatch.read(self._run.id).state_name == recovery.BURIED

    def _is_over(self) -> bool:
        """Whether the run has recorded its own end, or was evicted and goes on in another Job."""
        run = dispatch.read(self._run.id)
        assert run.state
        if run.infrastructure_pid != self._identifier or run.state.is_scheduled():
            return True
        if run.state.is_cancelled() and not run.run_count:
            raise PaddockError(f"Prefect cancelled the run before it began: {run.state.message}")
        return run.state.is_final() and not run.state.is_crashed()

    def _waiting(self, ahead: str) -> None:
        self._tell(f"waiting for {ahead}")

    def _tell(self, news: str | None) -> None:
        """Log it once for those who want the run. Raises if a GPU run has none left."""
        if (job := self._job()) is None:
            return
        submission, audience = job.submission, [job.submission.id]
        if self._flow.name == "quantize":
            key = submission.single.plan.model.artifact
            audience = job.ledger.claims.claimants(key, Status.PENDING)
        elif self._flow.name == "profile" and submission.status is not Status.DEPLOYED:
            audience = []
        if not audience:
            raise Cancelled("The work is no longer wanted.")
        if news and news not in self._told:
            self._told.add(news)
            job.ledger.logs.write(audience, "INFO", f"{job.flow}: {news}")

    def _withdraw(self) -> None:
        if job := self._job():
            job.ledger.runs.drop_run(job.submission.id, job.flow)
            if self._flow.name == "quantize" and (build := self._run.idempotency_key):
                # Whoever wants the artifact next gets a run of their own.
                job.ledger.claims.rebuild(job.submission.single.plan.model.artifact, build)
        self._end(CancelledState(message="The work is no longer wanted."))

    def _fail(self, cause: PaddockError) -> None:
        failed = recovery.state_of(cause)
        for hook in self._flow.on_crashed_hooks:
            hook(self._flow, dispatch.read(self._run.id), failed)  # It may have new parameters.
        self._end(failed)

    def _end(self, state: State) -> None:
        if self._job_name:
            jobs.delete_job(self._namespace, self._job_name)
        with get_client(sync_client=True) as client:
            client.set_flow_run_state(self._run.id, state, force=True)

    def _name_the_job(self) -> None:
        with get_client(sync_client=True) as client:
            client.update_flow_run(self._run.id, infrastructure_pid=self._identifier)

    def _job(self) -> Job | None:
        with suppress(KeyError, NotFound):
            submission = self._context.ledger.submissions.get(self._run.parameters["submission_id"])
            return Job(
                self._context, submission, self._flow.name, str(self._run.id), log, self._pool
            )
        return None

    @property
    def _identifier(self) -> str:
        return f"{self._namespace}:{self._job_name}"


def _patiently(work: Callable[[], T]) -> T:
    """Outlast any outage of the ledger, of Prefect or of Kubernetes."""
    while True:
        try:
            with dispatch.reaching_prefect():
                return work()
        except Unavailable as error:
            log.warning("Trying again in a moment: %s", error)
            time.sleep(5 * POLL_SECONDS)
