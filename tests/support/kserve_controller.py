"""A stand-in for KServe 0.20's controller in Standard mode, written from KServe's source.

It sends a Deployment and a Service to the real API server. Kubernetes' controllers make the pod.
"""

from collections import defaultdict

from tests.support.kserve_pod import LABEL, ReconcileError, pod_template
from tests.support.servers import free_address

SERVICES = "/apis/serving.kserve.io/v1beta1"


class KServeController:
    def __init__(self, plane):
        self._plane = plane
        self._reported = {}
        self._addresses = defaultdict(free_address)

    def reconcile(self, pods):
        services = self._plane.get(f"{SERVICES}/inferenceservices")["items"]
        if not services:
            return
        owned = {}
        for kind, group in (("deployments", "/apis/apps/v1"), ("services", "/api/v1")):
            for each in self._plane.get(f"{group}/{kind}", labelSelector=LABEL)["items"]:
                owned[kind, each["metadata"]["ownerReferences"][0]["uid"]] = each
        for service in services:
            meta = service["metadata"]
            if "deletionTimestamp" in meta:
                continue
            status = self._reconcile(service, owned, [p for p in pods if _key(p) == _key(service)])
            if status != self._reported.get(meta["uid"]):
                self._reported[meta["uid"]] = status
                path = "{}/namespaces/{namespace}/inferenceservices/{name}".format(SERVICES, **meta)
                self._plane.patch(f"{path}/status", status=status)

    def address_of(self, pod):
        """In place of its Service's DNS name, a predictor's pod always gets the same address."""
        return self._addresses[_key(pod)] if LABEL in pod["metadata"].get("labels", {}) else None

    def _reconcile(self, service, owned, pods):
        uid = service["metadata"]["uid"]
        try:
            deployment = owned.get(("deployments", uid)) or self._create_deployment(service)
            port = (owned.get(("services", uid)) or self._expose(service, deployment))["spec"]
        except ReconcileError as error:  # This sets no model status and no address.
            return _readiness(
                {"status": "False", "reason": "ReconcileFailed", "message": str(error)}
            )
        url = f"http://{self._addresses[_key(service)]}:{port['ports'][0]['targetPort']}"
        ready = _predictor_condition(deployment)
        model = _model_status(pods, ready["status"] == "True")
        return _readiness(ready) | {"modelStatus": model, "address": {"url": url}}

    def _create_deployment(self, service):
        template = pod_template(self._plane, service)
        predictor = service["spec"]["predictor"]
        spec = {
            "replicas": predictor["minReplicas"],
            "selector": {"matchLabels": {"app": template["metadata"]["labels"]["app"]}},
            "strategy": predictor.get("deploymentStrategy", {}),
            "template": template,
        }
        return self._create("/apis/apps/v1", "deployments", service, template["metadata"], spec)

    def _expose(self, service, deployment):
        template = deployment["spec"]["template"]
        port = template["spec"]["containers"][0]["ports"][0]["containerPort"]
        spec = {
            "selector": deployment["spec"]["selector"]["matchLabels"],
            "ports": [{"port": 80, "targetPort": port}],
        }
        return self._create("/api/v1", "services", service, template["metadata"], spec)

    def _create(self, group, kind, service, metadata, spec):
        meta = service["metadata"]
        owner = {"apiVersion": service["apiVersion"], "kind": service["kind"], "controller": True}
        owner |= {"name": meta["name"], "uid": meta["uid"], "blockOwnerDeletion": True}
        metadata = metadata | {"name": f"{meta['name']}-predictor", "ownerReferences": [owner]}
        response = self._plane.http.post(
            f"{group}/namespaces/{meta['namespace']}/{kind}",
            params={"fieldValidation": "Strict"},
            json={"metadata": metadata, "spec": spec},
        )
        if response.is_error:
            raise ReconcileError(f"fails to reconcile predictor: {response.json()['message']}")
        return response.json()


def _key(found):
    meta = found["metadata"]
    return meta["namespace"], meta.get("labels", {}).get(LABEL, meta["name"])


def _readiness(condition):
    return {"conditions": [condition | {"type": kind} for kind in ("PredictorReady", "Ready")]}


def _predictor_condition(deployment):
    """`PropagateRawStatus` in inference_service_status.go. A refused pod comes before all else."""
    found = {each["type"]: each for each in deployment["status"].get("conditions", ())}
    refused = found.get("ReplicaFailure", {}).get("status") == "True"
    source = found["ReplicaFailure"] if refused else found.get("Available", {})
    if not refused and source.get("status") == "True":
        return {"status": "True"}
    return {"status": "False"} | {key: source.get(key, "") for key in ("reason", "message")}


def _model_status(pods, ready):
    """`PropagateModelStatus`, in the same file. Without a pod, the model is just in progress."""
    if ready:
        return {"transitionStatus": "UpToDate"}
    status = pods[0]["status"] if pods else {}
    for each in (*status.get("initContainerStatuses", ()), *status.get("containerStatuses", ())):
        ended = each["state"].get("terminated", {})
        if each["state"].get("waiting", {}).get("reason") == "CrashLoopBackOff":
            ended = each["lastState"]["terminated"]
        if ended.get("exitCode"):
            failure = {"reason": "ModelLoadFailed", "message": ended.get("message", "")}
            return {"transitionStatus": "BlockedByFailedLoad", "lastFailureInfo": failure}
    return {"transitionStatus": "InProgress"}
