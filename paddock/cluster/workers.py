"""A Prefect Kubernetes worker for each work pool, all in one process."""

import asyncio
import threading
from collections.abc import Callable
from typing import Any

from prefect import get_client
from prefect.client.schemas import FlowRun, StateType
from prefect.client.schemas.filters import FlowRunFilter, WorkPoolFilter
from prefect.states import Scheduled
from prefect_kubernetes.worker import (
    KubernetesWorker,
    KubernetesWorkerJobConfiguration,
    KubernetesWorkerResult,
)

from flows.support.watcher import Watcher
from paddock.cluster.job_monitor import NO_JOB, JobMonitor
from services.context import Context


class Worker(KubernetesWorker):
    """Hands each run to a `JobMonitor`, which decides when to create its Job."""

    def __init__(self, context: Context, pool: str) -> None:
        super().__init__(
            work_pool_name=pool, name=f"paddock-{pool}", create_pool_if_not_found=False
        )
        self._context = context

    @classmethod
    def __dispatch_key__(cls) -> str:
        return "paddock"  # Its `type` is inherited, so the pools stay ordinary Kubernetes pools.

    async def run(
        self,
        flow_run: FlowRun,
        configuration: KubernetesWorkerJobConfiguration,
        task_status: Any = None,
    ) -> KubernetesWorkerResult:
        loop = asyncio.get_running_loop()
        create = super().run

        def create_job() -> str:
            fitted = configuration.model_copy(deep=True)  # This may be called again.
            monitor.fit_pod(fitted.job_manifest["spec"]["template"]["spec"])
            creating = asyncio.run_coroutine_threadsafe(create(flow_run, fitted), loop)
            return str(creating.result().identifier)

        # Clear the Job id, which an evicted run still has from its previous Job.
        await self.client.update_flow_run(flow_run.id, infrastructure_pid=NO_JOB)
        monitor = await asyncio.to_thread(JobMonitor, self._context, flow_run.id)
        _start_monitor(monitor, create_job)
        task_status.started(None)
        return KubernetesWorkerResult(identifier=str(flow_run.id), status_code=0)


def serve(context: Context) -> None:
    pools = context.settings.pools

    async def work() -> None:
        await asyncio.gather(*(Worker(context, pool).start() for pool in pools))

    _take_over(context, pools)
    Watcher(context).start()
    asyncio.run(work())


def _take_over(context: Context, pools: list[str]) -> None:
    """Take over the previous worker's runs. There is only ever one worker process."""
    in_progress = {"state": {"type": {"any_": [StateType.PENDING, StateType.RUNNING]}}}
    with get_client(sync_client=True) as client:
        for run in client.read_flow_runs(
            flow_run_filter=FlowRunFilter.model_validate(in_progress),
            work_pool_filter=WorkPoolFilter.model_validate({"name": {"any_": pools}}),
        ):
            if run.infrastructure_pid not in (None, NO_JOB):
                _start_monitor(JobMonitor(context, run.id), None)
            else:
                client.set_flow_run_state(run.id, Scheduled(), force=True)


def _start_monitor(monitor: JobMonitor, create_job: Callable[[], str] | None) -> None:
    threading.Thread(target=monitor.watch, args=(create_job,), daemon=True).start()
