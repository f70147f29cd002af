"""The pod spec shared by replicas and flow runs, and diagnosis of pods that do not run."""

from blocks.kubernetes.api import Object
from domain.deployment.gpus import GPU_RESOURCE, GpuClass
from domain.deployment.resources import Problem

OWNER = {"app.kubernetes.io/part-of": "paddock", "app.kubernetes.io/managed-by": "paddock"}
COMPONENT = "app.kubernetes.io/component"
HOME = "/var/lib/paddock"

_CHECK_IMAGE = "Check the setting image, and that the nodes may pull it."


def pod_spec(container: Object, gpu: GpuClass | None, service_account: str) -> Object:
    """A single-container pod, with a dedicated GPU if `gpu` is given."""
    if gpu:
        limits = {"memory": f"{gpu.host_memory_gb:g}G", GPU_RESOURCE: "1"}
        requests = limits | {"cpu": f"{gpu.cpus:g}"}
    else:
        limits = {"memory": "8G"}
        requests = {"cpu": "500m", "memory": "1G"}
    common = {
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
    return spec | {"nodeSelector": gpu.selector, "tolerations": tolerations}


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
                remedy="Check that gpu_classes matches the nodes' labels, taints and free GPUs.",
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
    if terminated.get("reason") == "OOMKilled":
        return Problem(
            cause=f"The container {container['name']} ran out of memory (OOMKilled).",
            remedy="Raise its memory limit: for a GPU pod, host_memory_gb in gpu_classes.",
        )
    return Problem.ended(terminated.get("message", ""), f"The container {container['name']}")
