"""The doctor's checks of Prefect and Kubernetes."""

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
    checks: dict[str, Callable[[], str]] = {"prefect": partial(_prefect, context)}
    checks["kserve"] = partial(_kserve, context)
    checks["replica account"] = partial(_account, context)
    return checks | {f"gpus {name}": partial(_gpus, context, name) for name in context.slots}


def _prefect(context: Context) -> str:
    pools, wanted = context.settings.pools, deployments(context.settings)
    with reaching_prefect(), get_client(sync_client=True) as prefect:
        try:
            for deployment in wanted:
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
    return f"{len(wanted)} deployments, and workers for {', '.join(pools)}."


def _kserve(context: Context) -> str:
    """A dry run meets the CRD, KServe's webhooks and our rights, as a real replica would."""
    runtime = context.runtime
    assert isinstance(runtime, kserve.KServeRuntime)
    for gpu_class in context.slots:
        uri = context.store.uri("doctor")
        runtime.create(
            ReplicaSpec(name="doctor", gpu_class=gpu_class, model_uri=uri), dry_run="All"
        )
    return f"It accepts Paddock's InferenceServices, and has {len(runtime.names())}."


def _account(context: Context) -> str:
    read = client.CoreV1Api(api.connection()).read_namespaced_service_account
    try:
        account = api.ask(read, kserve.ACCOUNT, context.settings.namespace)
    except NotFound as error:
        raise PaddockError(error.cause, _APPLY) from None
    secrets = [each["name"] for each in account.get("secrets", ())]
    return f"{kserve.ACCOUNT} reads the bucket with {', '.join(secrets) or 'its cloud role'}."


def _gpus(context: Context, name: str) -> str:
    gpu = context.settings.gpu_classes[name]
    selector = ",".join(f"{label}={value}" for label, value in gpu.selector.items())
    found = api.ask(client.CoreV1Api(api.connection()).list_node, label_selector=selector)["items"]

    def obstacles(node: api.Object) -> set[str]:
        taints = node["spec"].get("taints", ())
        return {t["key"] for t in taints if t["effect"] != "PreferNoSchedule"} - set(gpu.taints)

    usable = [node for node in found if not obstacles(node)]
    count = sum(int(node["status"].get("allocatable", {}).get(GPU_RESOURCE, 0)) for node in usable)
    detail = f"{count} usable on {len(found)} node(s) with {selector}, for {gpu.slots} slot(s)."
    if count < gpu.slots:
        taints = sorted(set().union(*map(obstacles, found)))
        raise PaddockError(
            detail + (f" Not tolerated: {', '.join(taints)}." if taints else ""),
            f"Correct the node_selector, taints or slots of gpu_classes.{name}.",
        )
    return detail
