"""The volume that keeps downloaded models and compiled kernels from one pod to the next.

Flows and replicas mount different folders of it. Compiled kernels are code, so a flow, which holds
Paddock's secrets, never reads what a replica wrote.
"""

from contextlib import suppress

from kubernetes import client

from blocks.kubernetes import api
from blocks.kubernetes.api import Object
from blocks.kubernetes.pods import USER, set_variables
from domain.deployment.shared_cache import FOLDER
from domain.errors import NotFound

_MODEL_VARIABLES = {"HF_HUB_CACHE": FOLDER}  # Tokens stay in HF_HOME, in the pod.
_KERNEL_VARIABLES = {
    "VLLM_CACHE_ROOT": f"{FOLDER}/vllm",
    "TRITON_CACHE_DIR": f"{FOLDER}/triton",
    "FLASHINFER_WORKSPACE_BASE": f"{FOLDER}/flashinfer",
    "CUDA_CACHE_PATH": f"{FOLDER}/cuda",
}


def usable_claim(namespace: str, name: str | None) -> str | None:
    """The claim's name, if pods on any node can mount it. Otherwise it would keep them pending."""
    if name is None:
        return None
    read = client.CoreV1Api(api.connection()).read_namespaced_persistent_volume_claim
    with suppress(NotFound):
        claim = api.call(read, name, namespace)
        is_shared = "ReadWriteMany" in claim["status"].get("accessModes", ())  # set once bound
        if is_shared and "deletionTimestamp" not in claim["metadata"]:
            return name
    return None


def mount_models(pod: Object, claim: str) -> None:
    """For a flow. A replica needs no Hub cache: its ranker's artifact includes the encoder."""
    _mount(pod, claim, "models", _MODEL_VARIABLES)


def mount_kernels(pod: Object, claim: str, gpu_class: str) -> None:
    """For a replica. vLLM keys its entries by the model's config, so fine-tunes share them."""
    _mount(pod, claim, f"kernels/{gpu_class}", _KERNEL_VARIABLES)


def _mount(pod: Object, claim: str, folder: str, variables: dict[str, str]) -> None:
    [container] = pod["containers"]
    pod["volumes"].append({"name": "cache", "persistentVolumeClaim": {"claimName": claim}})
    pod["securityContext"] |= {"fsGroup": USER, "fsGroupChangePolicy": "OnRootMismatch"}
    container["volumeMounts"].append({"name": "cache", "mountPath": FOLDER, "subPath": folder})
    set_variables(pod, variables)
