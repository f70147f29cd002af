"""Watches a flow run's Kubernetes Job, and records the problems that its pod cannot report.

A GPU pod cannot be scheduled until a replica has freed a GPU. So the monitor takes the run's slot
before it creates the Job, and the flow in the pod then uses the same slot.
"""

import logging
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from itertools import count
from typing import Any
from uuid import UUID

from prefect import Flow, get_client
from prefect.client.schemas import State
from prefect.exceptions import InfrastructureError
from prefect.flows import load_flow_from_entrypoint
from prefect.states import Cancelled as CancelledState
from prefect.states import Completed
from tenacity import before_sleep_log, retry, retry_if_exception_type, wait_fixed

from blocks.kubernetes import cache, jobs
from blocks.kubernetes.api import Object
from blocks.kubernetes.pods import diagnose, request_disk, set_variables
from blocks.kubernetes.refusals import refusal
from blocks.settings import CPU_POOL
from domain.deployment.resources import Problem
from domain.errors import Cancelled, NotFound, PaddockError, Unavailable, explain
from domain.submission.lifecycle import Status
from domain.submission.submission import Outcome
from flows.support import recovery
from services.context import Context
from services.evaluation.profiles import claim_profile, reuse_profile
from services.runs import dispatch
from services.runs.run import UNWANTED, ActiveRun
from services.runs.slots import hold_slot, slot_of_run
from services.runs.subjects import SubmissionSubject

POLL_SECONDS = 1
NO_JOB = "none:"  # a run's infrastructure id until it has a Job
NO_POD = Problem(
    cause="The run's Job has created no pod.",
    remedy="See `kubectl describe job`, and check that the cluster's controllers are running.",
    permanent=False,
)

log = logging.getLogger(__name__)

# For outages of the ledger, Prefect or Kubernetes. There is no limit on the attempts.
retry_outages = retry(
    retry=retry_if_exception_type(Unavailable),
    wait=wait_fixed(5 * POLL_SECONDS),
    before_sleep=before_sleep_log(log, logging.WARNING),
)


class JobMonitor:
    def __init__(self, context: Context, run_id: UUID) -> None:
        self._context = context
        self._namespace = str(context.settings.namespace)
        self._run = run = dispatch.read(run_id)
        with get_client(sync_client=True) as client:
            assert run.deployment_id
            entrypoint = client.read_deployment(run.deployment_id).entrypoint
        self._flow: Flow[..., Any] = load_flow_from_entrypoint(str(entrypoint))
        self._pool = str(run.work_pool_name)
        self._job_name = (run.infrastructure_pid or "").rpartition(":")[2]
        self._logged: set[str] = set()

    def watch(self, create_job: Callable[[], str] | None = None) -> None:
        """Without `create_job`, the run already has a Job from an earlier worker."""
        try:
            self._run_job(create_job)
        except Cancelled:
            self._cancel()
        except Exception as error:
            self._fail(explain(error))

    @retry_outages
    def _run_job(self, create_job: Callable[[], str] | None) -> None:
        """A retry keeps the Job, if it has been created."""
        with ExitStack() as held, dispatch.reaching_prefect():
            if self._pool != CPU_POOL:
                if self._flow.name == "profile" and self._reuse_profile(held):
                    return
                request = slot_of_run(str(self._run.id), self._flow.name, self._pool)
                held.enter_context(hold_slot(self._context, request, self._on_wait))
            if create_job:
                self._job_name = self._job_name or self._create(create_job)
                retry_outages(dispatch.update)(self._run.id, infrastructure_pid=self._identifier)
            self._await_start()
            self._await_end()

    def _create(self, create_job: Callable[[], str]) -> str:
        try:
            return create_job().rpartition(":")[2]
        except InfrastructureError as error:
            problem = refusal("Kubernetes refused the run's Job", str(error))
        if problem.permanent:
            raise problem.as_error(PaddockError)
        self._report(problem.cause)
        raise problem.as_error(Unavailable)

    def fit_pod(self, pod: Object) -> None:
        """Add to the work pool's pod template what depends on the run."""
        settings = self._context.settings
        request_disk(pod, self._model_bytes())
        if claim := cache.usable_claim(self._namespace, settings.cache_claim):
            cache.mount_models(pod, claim)
        if self._flow.name == "profile" and self._pool != CPU_POOL:  # It runs a replica.
            set_variables(pod, settings.replica_environment)

    def _model_bytes(self) -> float:
        """The size of the weights that the run keeps on its pod's disk."""
        subject = self._subject()
        if subject is None or self._pool == CPU_POOL:
            return 0
        plan = subject.submission.single.plan
        if self._flow.name == "quantize":
            return plan.model.facts.weight_bytes("none") + plan.model.weight_bytes
        return plan.replica.weight_bytes

    def _reuse_profile(self, held: ExitStack) -> bool:
        """Complete the run without a GPU if the profile exists, or once another run has made it."""
        subject = self._subject()
        if subject is None:
            return False
        self._report(None)
        run = subject.attach(
            ActiveRun(self._context, "profile", str(self._run.id), log, self._pool)
        )
        key = claim_profile(run)
        purpose = "a profile of the same replica"
        held.enter_context(run.ledger.locks.hold(f"pod for {key}", purpose, self._on_wait))
        if self._job_name or self._run.parameters.get("remeasure") or not reuse_profile(run, key):
            return False
        subject.state.begin(run.id)
        subject.state.end(run.id, Outcome.COMPLETED)
        self._end(Completed(message="Reused a profile, without a GPU."))
        return True

    @retry_outages
    def _await_start(self) -> None:
        timeout = self._context.settings.pod_start_timeout
        deadline = time.monotonic() + timeout
        problem = None
        while time.monotonic() < deadline:
            pod = jobs.pod_of(self._namespace, self._job_name)
            if pod is None:
                if self._has_ended():
                    return
                problem = jobs.refusal_of(self._namespace, self._job_name) or NO_POD
            elif pod["status"]["phase"] != "Pending":
                return
            else:
                problem = diagnose(pod)
            if problem and problem.permanent:
                raise problem.as_error(PaddockError)
            self._report(problem.cause if problem and problem is not NO_POD else None)
            time.sleep(POLL_SECONDS)
        late = f"The run's pod had not started after {timeout:g} s."
        if problem:
            raise PaddockError(f"{late} {problem.cause}", problem.remedy)
        raise PaddockError(late, "For a slow registry, raise the setting pod_start_timeout.")

    @retry_outages
    def _await_end(self) -> None:
        polls = count(1)
        while pod := jobs.pod_of(self._namespace, self._job_name):
            if pod["status"]["phase"] in ("Succeeded", "Failed"):
                break
            if next(polls) % 15 == 0 and self._is_dead():  # It hangs, or its node is gone.
                jobs.delete_job(self._namespace, self._job_name)
                return
            time.sleep(POLL_SECONDS)
        if not (self._has_ended() or self._is_dead()):
            problem = diagnose(pod) if pod else None
            raise problem.as_error(PaddockError) if problem else recovery.killed()

    def _is_dead(self) -> bool:
        return dispatch.read(self._run.id).state_name == recovery.DEAD

    def _has_ended(self) -> bool:
        """Whether the run has recorded its own end, or was evicted and continues in another Job."""
        run = dispatch.read(self._run.id)
        assert run.state
        if run.infrastructure_pid != self._identifier or run.state.is_scheduled():
            return True
        if run.state.is_cancelled() and not run.run_count:
            raise PaddockError(f"Prefect cancelled the run before it began: {run.state.message}")
        return run.state.is_final() and not run.state.is_crashed()

    def _on_wait(self, reason: str) -> None:
        self._report(f"waiting for {reason}")

    def _report(self, message: str | None) -> None:
        """Log each message once. Raises `Cancelled` if no submission needs the run any more."""
        subject = self._subject()
        if subject is None:
            return
        ledger = self._context.ledger
        submission = subject.submission
        requesters = [submission.id]
        if self._flow.name == "quantize":
            key = submission.single.plan.model.artifact
            requesters = ledger.claims.claimants(key, Status.PENDING)
        elif self._flow.name == "profile" and submission.status is not Status.DEPLOYED:
            requesters = []
        if not requesters:
            raise Cancelled(UNWANTED)
        if message and message not in self._logged:
            self._logged.add(message)
            ledger.logs.write(requesters, "INFO", f"{subject.flow}: {message}")

    @retry_outages
    def _cancel(self) -> None:
        if subject := self._subject():
            subject.state.cancel_queued()
            if self._flow.name == "quantize" and (build := self._run.idempotency_key):
                # The artifact's next claimant starts a new run.
                key = subject.submission.single.plan.model.artifact
                self._context.ledger.claims.rebuild(key, build)
        self._end(CancelledState(message=UNWANTED))

    @retry_outages
    def _fail(self, cause: PaddockError) -> None:
        failed = recovery.failed_state(cause)
        for hook in self._flow.on_crashed_hooks:
            hook(self._flow, self._run, failed)
        self._end(failed)

    def _end(self, state: State) -> None:
        if self._job_name:
            jobs.delete_job(self._namespace, self._job_name)
        dispatch.force_state(self._run.id, state)

    def _subject(self) -> SubmissionSubject | None:
        with suppress(KeyError, NotFound):
            submission_id = self._run.parameters[SubmissionSubject.parameter]
            return SubmissionSubject.load(self._context, self._flow.name, submission_id, self._pool)
        return None

    @property
    def _identifier(self) -> str:
        return f"{self._namespace}:{self._job_name}"
