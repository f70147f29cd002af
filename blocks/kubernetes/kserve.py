"""Replicas as KServe InferenceServices."""

import time
from contextlib import suppress

from kubernetes import client
from prefect.blocks.core import Block
from pydantic import Field

from blocks.kubernetes import api, cache
from blocks.kubernetes.api import Object
from blocks.kubernetes.pods import (
    COMPONENT,
    HOME,
    OWNER,
    diagnose,
    pod_spec,
    request_disk,
    set_variables,
)
from blocks.kubernetes.refusals import refusal
from domain.deployment.gpus import GpuClass
from domain.deployment.resources import Problem, ReplicaSpec
from domain.errors import NotFound, PaddockError, Unavailable

GROUP = "serving.kserve.io"
VERSION = "v1beta1"
PLURAL = "inferenceservices"
ACCOUNT = "paddock-replica"  # Its Secret gives KServe's downloader access to the bucket.
CONTAINER = "kserve-container"
PORT = 8080
MODELS = "/mnt/models"
STOP_SECONDS = 60
TRIAL_SECONDS = 30
ADDRESS_CACHE_SECONDS = 2  # so that chat requests rarely query the API server

_REFUSALS = {  # by the reason of the condition PredictorReady
    "ReconcileFailed": "KServe could not create the replica (ReconcileFailed)",
    "FailedCreate": "Kubernetes refused the replica's pod",
    "ReplicaSetCreateError": "Kubernetes refused the replica's ReplicaSet",
}
_NO_POD = Problem(
    cause="KServe has made no pod for the replica.", remedy="See the log of KServe's controller."
)

_addresses: dict[tuple[str, str], tuple[float, str]] = {}


class KServeRuntime(Block):
    """Runs each replica as an InferenceService, on one GPU of its class."""

    _block_type_name = "Paddock KServe Runtime"

    namespace: str
    image: str = Field(description="Built from deploy/Dockerfile.")
    gpu_classes: dict[str, GpuClass]
    start_timeout: float = Field(default=600, description="Seconds that a model may take to load.")
    environment: dict[str, str] = Field(default={}, description="Variables for each replica.")
    cache_claim: str | None = Field(default=None, description="Keeps vLLM's compiled kernels.")

    def render(self, spec: ReplicaSpec) -> Object:
        folders = {role: f"{MODELS}/{role}" for role in spec.uris}
        probe = {"httpGet": {"path": f"/v1/models/{spec.name}", "port": PORT}, "timeoutSeconds": 10}
        arguments = [*spec.arguments, "--host", "0.0.0.0", "--port", str(PORT), "--verify"]
        for role, folder in folders.items():
            arguments += [f"--{role}", folder]
        container = {
            "name": CONTAINER,
            "image": self.image,
            "command": ["python", "-P", "-m", "gpu.server"],
            "args": arguments,
            "env": [{"name": "HOME", "value": HOME}, {"name": "HF_HUB_OFFLINE", "value": "1"}],
            "ports": [{"containerPort": PORT, "protocol": "TCP"}],
            "startupProbe": probe
            | {"periodSeconds": 2, "failureThreshold": int(self.start_timeout / 2) + 1},
            "readinessProbe": probe | {"periodSeconds": 5},
            "livenessProbe": probe | {"periodSeconds": 15, "failureThreshold": 4},
        }
        pod = pod_spec(container, self.gpu_classes[spec.gpu_class], ACCOUNT)
        request_disk(pod, spec.weight_bytes)
        if claim := cache.usable_claim(self.namespace, self.cache_claim):
            cache.mount_kernels(pod, claim, spec.gpu_class)
        set_variables(pod, self.environment)
        predictor = pod | {
            "minReplicas": 1,
            "maxReplicas": 1,
            "deploymentStrategy": {"type": "Recreate"},  # There is no spare GPU to roll over to.
            "automountServiceAccountToken": False,
            "terminationGracePeriodSeconds": 10,
            "storageContainerName": f"paddock-{self.namespace}",  # in deploy/downloader.yaml
            "storageUris": [
                {"uri": spec.uris[role], "mountPath": folders[role]} for role in folders
            ],
        }
        labels = {COMPONENT: "replica", "networking.kserve.io/visibility": "cluster-local"}
        return {
            "apiVersion": f"{GROUP}/{VERSION}",
            "kind": "InferenceService",
            "metadata": {
                "name": spec.name,
                "labels": OWNER | labels | {"paddock/gpu-class": spec.gpu_class},
                "annotations": {
                    f"{GROUP}/deploymentMode": "Standard",
                    f"{GROUP}/autoscalerClass": "none",
                },
            },
            "spec": {"predictor": predictor},
        }

    def start(self, spec: ReplicaSpec, slot: int = 0) -> bool:
        if self._service(spec.name):
            problem = self.problem(spec.name)
            if not (problem and problem.permanent):
                return False
            self.stop(spec.name)
        self._create(self.render(spec))
        return True

    def trial_pod(self, spec: ReplicaSpec) -> Object:
        """The pod that the cluster makes for this replica. It is never scheduled, and is removed.

        A dry run would stop at the InferenceService, before most of what can refuse a replica.
        """
        service = self.render(spec)
        service["spec"]["predictor"]["schedulingGates"] = [{"name": "paddock/trial"}]
        del service["metadata"]["labels"]["app.kubernetes.io/managed-by"]  # It is no orphan.
        self.stop(spec.name)
        self._create(service)
        try:
            deadline = time.monotonic() + TRIAL_SECONDS
            while True:
                problem = self.problem(spec.name)
                if problem is None and (pods := self._pods(spec.name)):
                    return pods[0]
                if (problem and problem.permanent) or time.monotonic() > deadline:
                    raise (problem or _NO_POD).as_error(PaddockError)
                time.sleep(0.25)
        finally:
            self.stop(spec.name)

    def address(self, name: str) -> str | None:
        cached_at, address = _addresses.get((self.namespace, name), (0.0, ""))
        if address and time.monotonic() - cached_at < ADDRESS_CACHE_SECONDS:
            return address
        try:
            service = self._service(name) or {}
        except Unavailable:  # Replicas outlive an API server outage: use the cached address.
            if not address:
                raise
        else:
            address = service.get("status", {}).get("address", {}).get("url", "")
        _addresses[self.namespace, name] = time.monotonic(), address
        return address or None

    def problem(self, name: str) -> Problem | None:
        service = self._service(name)
        if service is None or "deletionTimestamp" in service["metadata"]:
            return Problem(cause=f"The InferenceService {name} has been deleted.", remedy="")
        pods = self._pods(name)
        if pods and (problem := diagnose(pods[0])):
            return problem
        status = service.get("status")
        if not status:
            remedy = "Check that its controller is running."
            return Problem(cause="KServe has not picked it up yet.", remedy=remedy, permanent=False)
        if pods and "address" in status:  # It has all that it needs, and KServe's status lags.
            return None
        for condition in status.get("conditions", ()):
            if what := _REFUSALS.get(condition.get("reason")):
                return refusal(what, condition.get("message", ""))
        model = status.get("modelStatus", {})
        if model.get("transitionStatus") == "InvalidSpec":
            message = model.get("lastFailureInfo", {}).get("message", "")
            return refusal("KServe refused the replica (InvalidSpec)", message)
        return None

    def output(self, name: str) -> list[str]:
        read = client.CoreV1Api(api.connection()).read_namespaced_pod_log
        for pod in self._pods(name):
            with suppress(PaddockError):  # A container that has not started has no log.
                log = api.call_raw(
                    read, pod["metadata"]["name"], self.namespace, container=CONTAINER
                )
                return log.decode(errors="replace").split("\n")[:-1]
        return []

    def names(self) -> list[str]:
        selector = ",".join(f"{label}={value}" for label, value in OWNER.items())
        services = self._call("list", label_selector=selector)["items"]
        return sorted(service["metadata"]["name"] for service in services)

    def stop(self, name: str) -> None:
        """Delete in the foreground, which frees the GPU, then in the background for a dead node."""
        _addresses.pop((self.namespace, name), None)
        for policy in ("Foreground", "Background"):
            with suppress(NotFound):
                self._call("delete", name, propagation_policy=policy)
            deadline = time.monotonic() + STOP_SECONDS
            while time.monotonic() < deadline:
                if self._service(name) is None:
                    return
                time.sleep(0.25)
        raise Unavailable(
            f"The InferenceService {name} was not deleted in time.",
            "Check that KServe's controller is running.",
        )

    def _create(self, service: Object) -> None:
        try:
            # Without Strict, the API server silently drops a field that its KServe does not know.
            self._call("create", service, field_validation="Strict")
        except NotFound as error:
            raise PaddockError(error.cause, "Install KServe, and Paddock's manifests.") from None

    def _service(self, name: str) -> Object | None:
        with suppress(NotFound):
            return self._call("get", name)
        return None

    def _pods(self, name: str) -> list[Object]:
        found = api.pods(self.namespace, f"{GROUP}/inferenceservice={name}")
        return [pod for pod in found if "deletionTimestamp" not in pod["metadata"]]

    def _call(self, verb: str, *args: object, **options: object) -> Object:
        method = getattr(
            client.CustomObjectsApi(api.connection()), f"{verb}_namespaced_custom_object"
        )
        return api.call(method, GROUP, VERSION, self.namespace, PLURAL, *args, **options)
