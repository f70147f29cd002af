"""Flow runs as Jobs."""

from contextlib import suppress
from datetime import UTC, datetime, timedelta

from kubernetes import client
from prefect_kubernetes.worker import KubernetesWorker

from blocks.kubernetes import api
from blocks.kubernetes.api import Object
from blocks.kubernetes.pods import COMPONENT, OWNER, pod_spec
from domain.deployment.gpus import GpuClass
from domain.errors import NotFound

ACCOUNT = "paddock"
SETTINGS = [
    {"configMapRef": {"name": "paddock"}},
    {"secretRef": {"name": "paddock"}},
    {"secretRef": {"name": "paddock-s3"}},
]


def job_template(namespace: str, image: str, gpu: GpuClass | None, ttl: int) -> Object:
    """Prefect's own template has no place for a GPU limit, a selector or a toleration."""
    template: Object = KubernetesWorker.get_default_base_job_template()
    variables = template["variables"]["properties"]
    defaults = {"namespace": namespace, "image": image, "finished_job_ttl": ttl}
    for name, default in defaults.items():
        variables[name]["default"] = default
    for name in ("cpu_limit", "cpu_request", "memory_limit", "memory_request"):
        del variables[name]
    del variables["service_account_name"]

    job = template["job_configuration"]["job_manifest"]["spec"]["template"]
    [container] = job["spec"]["containers"]
    # A CUDA image that asks for no GPU sees all those of its node. Prefect adds to this list.
    blind = [] if gpu else [{"name": "NVIDIA_VISIBLE_DEVICES", "value": "void"}]
    container |= {"envFrom": SETTINGS, "env": blind}
    job["spec"] |= pod_spec(container, gpu, ACCOUNT)
    job["metadata"] = {"labels": OWNER | {COMPONENT: "flow"}}
    return template


def pod_of(namespace: str, job: str) -> Object | None:
    """A pod on a dead node stays for ever, so one that should have gone by now counts as gone."""
    for pod in api.pods(namespace, f"batch.kubernetes.io/job-name={job}"):
        due = pod["metadata"].get("deletionTimestamp")
        if due is None or datetime.now(UTC) < datetime.fromisoformat(due) + timedelta(seconds=30):
            return pod
    return None


def delete_job(namespace: str, name: str) -> None:
    delete = client.BatchV1Api(api.connection()).delete_namespaced_job
    with suppress(NotFound):
        api.ask(delete, name, namespace, propagation_policy="Background")  # or its pod would stay
