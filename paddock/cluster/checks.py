"""The Prefect and Kubernetes checks that `paddock doctor` runs on a cluster."""

from collections.abc import Callable
from functools import partial

from kubernetes import client
from prefect import get_client
from prefect.exceptions import ObjectNotFound

from blocks.kubernetes import api, kserve
from domain.deployment.gpus import GPU_RESOURCE
from domain.deployment.resources import ReplicaSpec
from domain.errors import NotFound, PaddockError
from services.context import Context
from services.runs.deployments import deployments
from services.runs.dispatch import reaching_prefect

_APPLY = "Apply Paddock's manifests: `kubectl apply -k deploy`."


def cluster_checks(context: Context) -> dict[str, Callable[[], str]]:
    checks: dict[str, Callable[[], str]] = {
        "prefect": partial(_prefect, context),
        "kserve": partial(_kserve, context),
        "replica account": partial(_account, context),
    }
    for gpu_class in context.slots:
        checks[f"gpus {gpu_class}"] = partial(_gpus, context, gpu_class)
    return checks


def _prefect(context: Context) -> str:
    pools = context.settings.pools
    expected = deployments(context.settings)
    with reaching_prefect(), get_client(sync_client=True) as prefect:
        try:
            for deployment in expected:
                prefect.read_deployment_by_name(deployment.full_name)
            idle = [pool for pool in pools if prefect.read_work_pool(pool).status != "READY"]
        except ObjectNotFound:
            raise PaddockError(
                "A deployment or a work pool is missing.", "Run `paddock cluster install`."
            ) from None
    if idle:
        raise PaddockError(
            f"No worker polls {', '.join(idle)}.", "See `kubectl logs deploy/paddock-workers`."
        )
    return f"{len(expected)} deployments, and workers for {', '.join(pools)}."


def _kserve(context: Context) -> str:
    """A dry-run create exercises the CRD, KServe's webhooks and our RBAC permissions."""
    runtime = context.runtime
    assert isinstance(runtime, kserve.KServeRuntime)
    for gpu_class in context.slots:
        uri = context.store.uri("doctor")
        runtime.create(
            ReplicaSpec(name="doctor", gpu_class=gpu_class, model_uri=uri), dry_run="All"
        )
    return f"Accepts Paddock's InferenceServices ({len(runtime.names())} exist now)."


def _account(context: Context) -> str:
    read = client.CoreV1Api(api.connection()).read_namespaced_service_account
    try:
        account = api.call(read, kserve.ACCOUNT, context.settings.namespace)
    except NotFound as error:
        raise PaddockError(error.cause, _APPLY) from None
    secrets = [each["name"] for each in account.get("secrets", ())]
    return f"{kserve.ACCOUNT} reads the bucket with {', '.join(secrets) or 'its cloud role'}."


def _gpus(context: Context, name: str) -> str:
    gpu = context.settings.gpu_classes[name]
    selector = ",".join(f"{label}={value}" for label, value in gpu.selector.items())
    list_nodes = client.CoreV1Api(api.connection()).list_node
    nodes = api.call(list_nodes, label_selector=selector)["items"]

    usable = 0
    untolerated: set[str] = set()
    for node in nodes:
        taints = node["spec"].get("taints", ())
        blocking = {taint["key"] for taint in taints if taint["effect"] != "PreferNoSchedule"}
        blocking -= set(gpu.taints)
        untolerated |= blocking
        if not blocking:
            usable += int(node["status"].get("allocatable", {}).get(GPU_RESOURCE, 0))

    detail = f"{usable} usable on {len(nodes)} node(s) with {selector}, for {gpu.slots} slot(s)."
    if usable >= gpu.slots:
        return detail
    if untolerated:
        detail += f" Not tolerated: {', '.join(sorted(untolerated))}."
    raise PaddockError(detail, f"Correct the node_selector, taints or slots of gpu_classes.{name}.")
