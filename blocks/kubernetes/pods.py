"""The pod spec shared by replicas and flow runs, and diagnosis of pods that do not run."""

import math
from collections.abc import Mapping

from blocks.kubernetes.api import Object
from domain.deployment.gpus import GPU_RESOURCE, GpuClass
from domain.deployment.resources import Problem

OWNER = {"app.kubernetes.io/part-of": "paddock", "app.kubernetes.io/managed-by": "paddock"}
COMPONENT = "app.kubernetes.io/component"
HOME = "/var/lib/paddock"
USER = 10001  # as in the images
DOWNLOADER = "storage-initializer"  # KServe's init container
CPU_POD_CORES = 4
SCRATCH_BYTES = 4e9  # for logs, tokenizers, and the caches of a pod without the cache volume
DISK_MARGIN = 1.1  # Sizes are estimated from parameter counts.

_CHECK_IMAGE = "Check the settings image and cpu_image, and that the nodes may pull it."


def pod_spec(container: Object, gpu: GpuClass | None, service_account: str) -> Object:
    """A single-container pod, with a dedicated GPU if `gpu` is given.

    KServe and LimitRanges fill in a missing limit, and a limit below the request is refused.
    """
    cpus = gpu.cpus if gpu else CPU_POD_CORES
    limits = {"cpu": f"{cpus:g}"}
    if gpu:
        limits |= {"memory": f"{gpu.host_memory_gb:g}G", GPU_RESOURCE: "1"}
        requests = dict(limits)
    else:
        limits["memory"] = "8G"
        requests = {"cpu": "500m", "memory": "1G"}
    # Torch would start a thread for each of the node's cores, and be throttled.
    threads = {"name": "OMP_NUM_THREADS", "value": str(math.ceil(cpus))}
    common = {
        "env": [*container["env"], threads],
        "resources": {"limits": limits, "requests": requests},
        "terminationMessagePolicy": "FallbackToLogsOnError",
        "securityContext": {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}},
        "volumeMounts": [
            {"name": "home", "mountPath": HOME},
            {"name": "shared-memory", "mountPath": "/dev/shm"},  # Torch needs more than 64 MB.
        ],
    }
    spec = {
        "serviceAccountName": service_account,
        "enableServiceLinks": False,  # Their variables would be read as PADDOCK_* settings.
        "securityContext": {"runAsNonRoot": True, "seccompProfile": {"type": "RuntimeDefault"}},
        "containers": [container | common],
        "volumes": [
            {"name": "home", "emptyDir": {}},
            {"name": "shared-memory", "emptyDir": {"medium": "Memory", "sizeLimit": "2Gi"}},
        ],
    }
    if gpu is None:
        return spec
    tolerations = [{"key": key, "operator": "Exists", "effect": "NoSchedule"} for key in gpu.taints]
    if gpu.runtime_class:
        spec["runtimeClassName"] = gpu.runtime_class
    return spec | {"nodeSelector": gpu.selector, "tolerations": tolerations}


def request_disk(pod: Object, model_bytes: float) -> None:
    """Keep the pod off nodes that are too small. A limit would evict it for a low estimate."""
    gigabytes = math.ceil((DISK_MARGIN * model_bytes + SCRATCH_BYTES) / 1e9)
    pod["containers"][0]["resources"]["requests"]["ephemeral-storage"] = f"{gigabytes}G"


def set_variables(pod: Object, variables: Mapping[str, str]) -> None:
    [container] = pod["containers"]
    others = [each for each in container["env"] if each["name"] not in variables]
    container["env"] = others + [{"name": k, "value": value} for k, value in variables.items()]


def diagnose(pod: Object) -> Problem | None:
    status = pod.get("status", {})
    if status.get("reason") == "Evicted":
        return Problem(
            cause=f"The pod was evicted: {status.get('message', '')}".strip(),
            remedy="Give the nodes more free disk and memory.",
            killed=True,
        )
    for container in (
        *status.get("initContainerStatuses", ()),
        *status.get("containerStatuses", ()),
    ):
        if problem := _diagnose_container(container):
            return problem
    for condition in status.get("conditions", ()):
        if condition.get("reason") == "Unschedulable":
            return Problem(
                cause=f"The pod is Unschedulable: {condition['message'].split(' preemption:')[0]}",
                remedy="Check that gpu_classes matches the nodes' labels, taints and free GPUs, "
                "and that their disks have room for the model.",
                permanent=False,
            )
    return None


def _diagnose_container(container: Object) -> Problem | None:
    state = container.get("state", {})
    waiting = state.get("waiting", {})
    detail = f"{waiting.get('reason')}: {waiting.get('message', '')}".rstrip(":. ")
    match waiting.get("reason"):
        case "ErrImagePull" | "ImagePullBackOff" | "InvalidImageName" | "ErrImageNeverPull" as why:
            cause = f"The image {container['image']} cannot be pulled ({detail})."
            permanent = why in ("InvalidImageName", "ErrImageNeverPull")
            return Problem(cause=cause, remedy=_CHECK_IMAGE, permanent=permanent)
        case "CreateContainerConfigError" if "subPath" in detail:
            return Problem(
                cause=f"The cache cannot be mounted ({detail}).",
                remedy="Let root and user 10001 write to its volume, or unset cache_claim.",
            )
        case "CreateContainerConfigError":
            remedy = "Create the Secrets listed in the operator's guide."
            return Problem(
                cause=f"The pod cannot be created ({detail}).", remedy=remedy, permanent=False
            )

    terminated = state.get("terminated")
    if waiting and not terminated:  # The last exit no longer matters once it runs again.
        terminated = container.get("lastState", {}).get("terminated")
    if not terminated or terminated["exitCode"] == 0:
        return None
    if container["name"] == DOWNLOADER:
        return _download_failure(terminated, is_repeated=container["restartCount"] > 0)
    if terminated.get("reason") == "OOMKilled":
        return Problem(
            cause=f"The container {container['name']} ran out of memory (OOMKilled).",
            remedy="Raise its memory limit: for a GPU pod, host_memory_gb in gpu_classes.",
        )
    return Problem.ended(terminated.get("message", ""), f"The container {container['name']}")


def _download_failure(terminated: Object, is_repeated: bool) -> Problem:
    """The kubelet runs the downloader again, which gets past a dropped connection."""
    if terminated.get("reason") == "OOMKilled":
        detail = "it ran out of memory (OOMKilled)"
        remedy = "Give it a higher memory limit in deploy/downloader.yaml."
    else:
        detail = terminated.get("message", "").strip().rpartition("\n")[2] or "it logged nothing"
        remedy = "`paddock doctor` checks KServe's S3 settings. Check the key's rights too."
    cause = f"KServe could not download the model: {detail.rstrip('.')}."
    return Problem(cause=cause, remedy=remedy, permanent=is_repeated)
