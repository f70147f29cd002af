"""Flow runs as Jobs."""

from contextlib import suppress
from datetime import UTC, datetime, timedelta

from kubernetes import client
from prefect_kubernetes.worker import KubernetesWorker

from blocks.kubernetes import api
from blocks.kubernetes.api import Object
from blocks.kubernetes.pods import COMPONENT, OWNER, pod_spec
from blocks.kubernetes.refusals import refusal
from domain.deployment.gpus import GpuClass
from domain.deployment.resources import Problem
from domain.errors import NotFound

ACCOUNT = "paddock"
SETTINGS = [
    {"configMapRef": {"name": "paddock"}},
    {"secretRef": {"name": "paddock"}},
    {"secretRef": {"name": "paddock-s3"}},
]


def job_template(namespace: str, image: str, gpu: GpuClass | None, ttl: int) -> Object:
    """Prefect's Job template, extended with a GPU limit, a node selector and tolerations."""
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
    # A CUDA image that requests no GPU sees all of its node's GPUs. Prefect adds to this list.
    hide_gpus = [] if gpu else [{"name": "NVIDIA_VISIBLE_DEVICES", "value": "void"}]
    container |= {"envFrom": SETTINGS, "env": hide_gpus}
    job["spec"] |= pod_spec(container, gpu, ACCOUNT)
    job["metadata"] = {"labels": OWNER | {COMPONENT: "flow"}}
    return template


def pod_of(namespace: str, job: str) -> Object | None:
    """The Job's pod. Ignores one that is overdue for deletion, as pods on dead nodes are."""
    for pod in api.pods(namespace, f"batch.kubernetes.io/job-name={job}"):
        deleted_at = pod["metadata"].get("deletionTimestamp")
        if deleted_at is None or datetime.now(UTC) < datetime.fromisoformat(deleted_at) + timedelta(
            seconds=30
        ):
            return pod
    return None


def refusal_of(namespace: str, job: str) -> Problem | None:
    """Why the Job has no pod. Kubernetes says so only in an event."""
    list_events = client.CoreV1Api(api.connection()).list_namespaced_event
    selector = f"involvedObject.kind=Job,involvedObject.name={job},reason=FailedCreate"
    events = api.call(list_events, namespace, field_selector=selector)["items"]
    if not events:
        return None
    latest = max(events, key=lambda event: (event["lastTimestamp"], event["metadata"]["name"]))
    return refusal("Kubernetes refused the run's pod", latest["message"])


def delete_job(namespace: str, name: str) -> None:
    delete = client.BatchV1Api(api.connection()).delete_namespaced_job
    with suppress(NotFound):
        # Without a propagation policy, the Job's pod is left behind.
        api.call(delete, name, namespace, propagation_policy="Background")
