"""Flow runs as Jobs."""

from contextlib import suppress

from kubernetes import client
from prefect_kubernetes.worker import KubernetesWorker

from blocks.kubernetes import api
from blocks.kubernetes.api import Object
from blocks.kubernetes.pods import COMPONENT, HOME, OWNER, pod_spec
from domain.errors import NotFound
from domain.gpus import GpuClass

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
    # Prefect adds its own variables to a list.
    container |= {"envFrom": SETTINGS, "env": [{"name": "HOME", "value": HOME}]}
    job["spec"] |= pod_spec(container, gpu, ACCOUNT)
    job["metadata"] = {"labels": OWNER | {COMPONENT: "flow"}}
    return template


def pod_of(namespace: str, job: str, leaving: bool = False) -> Object | None:
    return next(iter(api.pods(namespace, f"batch.kubernetes.io/job-name={job}", leaving)), None)


def delete_job(namespace: str, name: str) -> None:
    delete = client.BatchV1Api(api.connection()).delete_namespaced_job
    with suppress(NotFound):
        api.ask(delete, name, namespace, propagation_policy="Background")  # or its pod would stay
