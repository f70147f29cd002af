"""The Prefect and Kubernetes checks that `paddock doctor` runs on a cluster."""

from collections.abc import Callable
from functools import cache, partial
from urllib.parse import urlsplit

from kubernetes import client
from prefect import get_client
from prefect.exceptions import ObjectNotFound

from blocks.kubernetes import api, kserve
from blocks.kubernetes.api import Object
from blocks.kubernetes.cache import usable_claim
from blocks.kubernetes.pods import DOWNLOADER
from domain.deployment.gpus import GPU_RESOURCE
from domain.deployment.resources import ReplicaSpec
from domain.errors import NotFound, PaddockError
from services.context import Context
from services.runs.deployments import deployments
from services.runs.dispatch import reaching_prefect

TrialPod = Callable[[str], Object]  # by GPU class

_APPLY = "Apply Paddock's manifests: `kubectl apply -k deploy`."


def cluster_checks(context: Context) -> dict[str, Callable[[], str]]:
    trial_pod = cache(partial(_trial_pod, context))
    checks: dict[str, Callable[[], str]] = {
        "prefect": partial(_prefect, context),
        "kserve": partial(_kserve, context, trial_pod),
        "kserve s3": partial(_kserve_s3, context, trial_pod),
        "replica account": partial(_account, context),
        "cache": partial(_cache, context),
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


def _trial_pod(context: Context, gpu_class: str) -> Object:
    runtime = context.runtime
    assert isinstance(runtime, kserve.KServeRuntime)
    uri = context.store.uri("doctor")
    return runtime.trial_pod(ReplicaSpec(name="doctor", gpu_class=gpu_class, model_uri=uri))


def _kserve(context: Context, trial_pod: TrialPod) -> str:
    for gpu_class in context.slots:
        trial_pod(gpu_class)
    count = len(context.runtime.names())
    return f"Makes a pod of each GPU class that the cluster admits. {count} replica(s) exist now."


def _kserve_s3(context: Context, trial_pod: TrialPod) -> str:
    """Reads what KServe gives its downloader, which needs no access to Secrets or ConfigMaps."""
    settings = context.settings
    try:
        pod = trial_pod(next(iter(context.slots)))
    except PaddockError:
        raise PaddockError("Not checked: KServe made no pod.", "Fix the check kserve.") from None
    [downloader] = (each for each in pod["spec"]["initContainers"] if each["name"] == DOWNLOADER)
    variables = {each["name"]: each.get("value") for each in downloader.get("env", ())}
    theirs = _server(variables.get("AWS_ENDPOINT_URL"), variables.get("AWS_DEFAULT_REGION"))
    ours = _server(settings.s3_endpoint, settings.s3_region)
    if theirs == ours:
        return f"Downloads from {ours}, as Paddock does."
    url = urlsplit(settings.s3_endpoint or "https://s3.amazonaws.com")
    annotations = {
        "endpoint": url.netloc,
        "usehttps": int(url.scheme == "https"),
        "region": settings.s3_region,
    }
    arguments = " ".join(f"{kserve.GROUP}/s3-{name}={value}" for name, value in annotations.items())
    raise PaddockError(
        f"KServe downloads from {theirs}, but Paddock uploads to {ours}.",
        f"Run `kubectl annotate --overwrite secret paddock-s3 {arguments}`.",
    )


def _server(endpoint: str | None, region: str | None) -> str:
    """The same text for each way to write an S3 server's address."""
    url = (endpoint or "").lower().rstrip("/")
    url = url.removesuffix(":443" if url.startswith("https:") else ":80")
    region = region or "us-east-1"
    if url in ("", "https://s3.amazonaws.com", f"https://s3.{region}.amazonaws.com"):
        url = "Amazon S3"
    return f"{url} in {region}"


def _cache(context: Context) -> str:
    name = context.settings.cache_claim
    if name is None:
        return "None, so each pod downloads Paddock's own models and compiles its kernels."
    if usable_claim(str(context.settings.namespace), name):
        return f"Pods share the claim {name}."
    return (
        f"None, because the claim {name} is not bound to a ReadWriteMany volume. For a cache, "
        "delete it, name a storage class that nodes can share in deploy/cache.yaml, and apply that."
    )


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
