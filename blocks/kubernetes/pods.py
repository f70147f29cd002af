"""What the pods of replicas and of flow runs have in common, and why one does not run."""

from blocks.kubernetes.api import Object
from domain.deployment.gpus import GPU_RESOURCE, GpuClass
from domain.deployment.resources import Problem

OWNER = {"app.kubernetes.io/part-of": "paddock", "app.kubernetes.io/managed-by": "paddock"}
COMPONENT = "app.kubernetes.io/component"
HOME = "/var/lib/paddock"

_IMAGE = "Check the setting image, and that the nodes may pull it."


def pod_spec(container: Object, gpu: GpuClass | None, account: str) -> Object:
    """A pod of one container, on a GPU of its own if it has a class."""
    limits = {"memory": f"{gpu.host_memory_gb:g}G", GPU_RESOURCE: "1"} if gpu else {"memory": "8G"}
    requests = limits | {"cpu": f"{gpu.cpus:g}"} if gpu else {"cpu": "500m", "memory": "1G"}
    common = {
        "resources": {"limits": limits, "requests": requests},
        "terminationMessagePolicy": "FallbackToLogsOnError",
        "securityContext": {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}},
        "volumeMounts": [
            {"name": "home", "mountPath": HOME},
            {"name": "shared-memory", "mountPath": "/dev/shm"},  # Torch outgrows the usual 64 MB.
        ],
    }
    spec = {
        "serviceAccountName": account,
        "enableServiceLinks": False,  # They would read as PADDOCK_* settings.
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
        if problem := _of_container(container):
            return problem
    for condition in status.get("conditions", ()):
        if condition.get("reason") == "Unschedulable":
            return Problem(
                cause=f"The pod is Unschedulable: {condition['message'].split(' preemption:')[0]}",
                remedy="Check that gpu_classes matches the nodes' labels, taints and free GPUs.",
                permanent=False,
            )
    return None


def _of_container(container: Object) -> Problem | None:
    state = container.get("state", {})
    waiting = state.get("waiting", {})
    said = f"{waiting.get('reason')}: {waiting.get('message', '')}".rstrip(":. ")
    match waiting.get("reason"):
        case "ErrImagePull" | "ImagePullBackOff" | "InvalidImageName" | "ErrImageNeverPull" as why:
            cause = f"The image {container['image']} cannot be pulled ({said})."
            return Problem(
                cause=cause, remedy=_IMAGE, permanent=why.startswith(("Inv", "ErrImageN"))
            )
        case "CreateContainerConfigError":
            remedy = "Create the Secrets that the operator's guide names."
            return Problem(
                cause=f"The pod cannot be made ({said}).", remedy=remedy, permanent=False
            )

    # A container that runs again has got over its last end.
    ended = state.get("terminated") or (
        waiting and container.get("lastState", {}).get("terminated")
    )
    if not ended or ended["exitCode"] == 0:
        return None
    if ended.get("reason") == "OOMKilled":
        return Problem(
            cause=f"The container {container['name']} ran out of memory (OOMKilled).",
            remedy="Raise its memory limit: for a GPU pod, host_memory_gb in gpu_classes.",
        )
    return Problem.ended(ended.get("message", ""), f"The container {container['name']}")
