"""Sees a flow run through its pod, and says in the ledger what the pod itself cannot.

A GPU pod cannot be scheduled until a replica has given way. So its slot is taken here, before its
Job exists, and the flow joins that slot from inside.
"""

import logging
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any

from prefect import Flow, get_client
from prefect.client.schemas import FlowRun, State
from prefect.flows import load_flow_from_entrypoint
from prefect.states import Cancelled as CancelledState
from prefect.states import Completed, Failed

from blocks.kubernetes import jobs
from blocks.kubernetes.pods import diagnose
from domain.errors import Cancelled, NotFound, PaddockError, Unavailable, explain
from domain.lifecycle import Status
from domain.resources import Trouble
from domain.submission import Outcome
from flows import dispatch, serving
from flows.deployments import needs_gpu
from flows.job import Job, slot_of_run
from flows.profile import reuse_profile
from flows.stages import KILLED
from flows.world import World

POLL_SECONDS = 1
NO_POD = Trouble(
    cause="Its Job has made no pod.",
    remedy="`kubectl describe job` says why, such as a quota or an admission rule.",
    lasting=False,
)

log = logging.getLogger(__name__)


class Escort:
    def __init__(self, world: World, run: FlowRun) -> None:
        self._world, self._run, self._namespace = world, run, str(world.settings.namespace)
        with get_client(sync_client=True) as client:
            assert run.deployment_id
            entrypoint = client.read_deployment(run.deployment_id).entrypoint
        self._flow: Flow[..., Any] = load_flow_from_entrypoint(str(entrypoint))
        self._job_name = (run.infrastructure_pid or "").rpartition(":")[2]
        self._told: set[str] = set()

    def accompany(self, create_job: Callable[[], str] | None = None) -> None:
        """Without `create_job`, the run has its Job from an earlier worker."""
        try:
            if create_job and self._needs_no_pod():
                self._end(Completed(message="Reused a profile, without a GPU."))
                return
            with ExitStack() as held:
                if needs_gpu(self._flow.name):
                    want = slot_of_run(str(self._run.id), self._flow.name, self._pool)
                    held.enter_context(serving.slot(self._world, want, self._waiting_for_slot))
                if create_job:
                    self._remember(create_job())
                self._await_start()
                self._await_end()
        except Cancelled as error:
            if job := self._job():
                job.ledger.journal.drop_run(job.submission.id, job.flow)
            self._end(CancelledState(message=str(error)))
        except Exception as error:
            failed: State = Failed(message=str(explain(error)))
            for hook in self._flow.on_crashed_hooks:
                hook(self._flow, self._run, failed)
            self._end(failed)

    def _await_start(self) -> None:
        timeout = self._world.settings.pod_start_timeout
        deadline, trouble = time.monotonic() + timeout, None
        while time.monotonic() < deadline:
            with suppress(Unavailable):
                pod = jobs.pod_of(self._namespace, self._job_name)
                if pod["status"]["phase"] != "Pending" if pod else self._is_over():
                    return
                trouble = diagnose(pod) if pod else NO_POD
                if trouble and trouble.lasting:
                    raise PaddockError(trouble.cause, trouble.remedy)
                self._tell(trouble.cause if pod and trouble else None)
            time.sleep(POLL_SECONDS)
        late = f"Its pod had not started after {timeout:g} s."
        if trouble:
            raise PaddockError(f"{late} {trouble.cause}", trouble.remedy)
        raise PaddockError(late, "For a slow registry, raise the setting pod_start_timeout.")

    def _await_end(self) -> None:
        while True:
            with suppress(Unavailable):
                pod = jobs.pod_of(self._namespace, self._job_name, leaving=True)
                if pod is None or pod["status"]["phase"] in ("Succeeded", "Failed"):
                    if self._is_over():
                        return
                    trouble = diagnose(pod) if pod else None
                    raise PaddockError(trouble.cause, trouble.remedy) if trouble else KILLED
            time.sleep(POLL_SECONDS)

    def _is_over(self) -> bool:
        """Whether the run has recorded its own end, or was evicted and goes on in another Job."""
        run = dispatch.read(self._run.id)
        moved = not (run.infrastructure_pid or "").endswith(f":{self._job_name}")
        state = run.state
        ended = state and (state.is_scheduled() or state.is_final()) and not state.is_crashed()
        return bool(moved or ended)

    def _needs_no_pod(self) -> bool:
        job = self._job()
        if not job or self._flow.name != "profile" or self._run.parameters.get("remeasure"):
            return False
        self._tell(None)
        if reused := reuse_profile(job) is not None:
            job.begin()
            job.ledger.journal.end_run(str(self._run.id), Outcome.COMPLETED, None)
        return reused

    def _waiting_for_slot(self, ahead: str) -> None:
        self._tell(f"waiting for {ahead}")

    def _tell(self, news: str | None) -> None:
        """Log it once for those who want the run. Raises if a GPU run has none left."""
        if (job := self._job()) is None:
            return
        submission, audience = job.submission, [job.submission.id]
        if self._flow.name == "quantize":
            audience = job.ledger.claims.claimants(
                submission.single.plan.model.artifact, Status.PENDING
            )
        elif self._flow.name == "profile" and submission.status is not Status.DEPLOYED:
            audience = []
        if not audience:
            raise Cancelled("The work is no longer wanted.")
        if news and news not in self._told:
            self._told.add(news)
            job.ledger.journal.write(audience, "INFO", f"{job.flow}: {news}")

    def _job(self) -> Job | None:
        with suppress(KeyError, NotFound):
            submission = self._world.ledger.submissions.get(self._run.parameters["submission_id"])
            return Job(self._world, submission, self._flow.name, str(self._run.id), log, self._pool)
        return None

    def _remember(self, identifier: str) -> None:
        self._job_name = identifier.rpartition(":")[2]
        with get_client(sync_client=True) as client:
            client.update_flow_run(self._run.id, infrastructure_pid=identifier)

    def _end(self, state: State) -> None:
        with get_client(sync_client=True) as client:
            client.set_flow_run_state(self._run.id, state, force=True)
        if self._job_name:
            jobs.delete_job(self._namespace, self._job_name)

    @property
    def _pool(self) -> str:
        return str(self._run.work_pool_name)
