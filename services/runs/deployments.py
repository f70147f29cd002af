"""The deployments of `prefect.yaml`, for a runner on one machine or for a cluster's work pools."""

from datetime import timedelta
from functools import cache
from importlib.resources import files
from typing import Any

import yaml
from prefect import Flow
from prefect.client.schemas.objects import ConcurrencyLimitConfig
from prefect.deployments.runner import RunnerDeployment
from prefect.events import DeploymentEventTrigger
from prefect.flows import load_flow_from_entrypoint
from prefect.types.entrypoint import EntrypointType

from blocks.settings import CPU_POOL, Settings

DEFAULT = "default"


def deployments(settings: Settings) -> list[RunnerDeployment]:
    """A run cannot change its pool, so a GPU flow has a deployment for each class."""
    if settings.namespace is None:
        return [_deployment(entry, settings, None) for entry in _entries().values()]
    return [
        _deployment(entry, settings, pool)
        for flow, entry in _entries().items()
        for pool in _pools(flow, settings)
    ]


def _pools(flow: str, settings: Settings) -> list[str]:
    if flow == "profile":  # An endpoint's profile needs no GPU.
        return settings.pools
    return list(settings.gpu_classes) if needs_gpu(flow) else [CPU_POOL]


def needs_gpu(flow: str) -> bool:
    return bool(_entries()[flow]["work_pool"]["name"] != CPU_POOL)


@cache
def _entries() -> dict[str, Any]:
    """The entries of `prefect.yaml`, by flow name."""
    project = yaml.safe_load((files("flows") / "prefect.yaml").read_text(encoding="utf-8"))
    return {
        entry["entrypoint"].split(".")[1].replace("_", "-"): entry
        for entry in project["deployments"]
    }


def _deployment(entry: dict[str, Any], settings: Settings, pool: str | None) -> RunnerDeployment:
    flow: Flow[..., Any] = load_flow_from_entrypoint(entry["entrypoint"])
    gpu_class = None if pool == CPU_POOL else pool
    limit = None if gpu_class else entry.get("concurrency_limit")
    if limit and pool:  # Prefect frees a concurrency slot if a pod takes 5 minutes to start.
        grace = min(86_400, int(settings.pod_start_timeout) + 300)
        limit = ConcurrencyLimitConfig(limit=limit, grace_period_seconds=grace)
    # A longer interval in the settings, such as `reconcile_interval`, slows the schedule too.
    min_interval = getattr(settings, f"{flow.name}_interval", 0)
    intervals = [
        timedelta(seconds=max(schedule["interval"], min_interval))
        for schedule in entry.get("schedules", ())
    ]
    return RunnerDeployment.from_flow(
        flow,
        name=gpu_class or DEFAULT,
        work_pool_name=pool,
        concurrency_limit=limit,
        interval=intervals or None,
        triggers=[DeploymentEventTrigger(**trigger) for trigger in entry.get("triggers", ())],
        entrypoint_type=EntrypointType.MODULE_PATH,
    )
