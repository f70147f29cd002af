"""A stand-in for KServe's controller and for its storage initializer."""

import base64
import json
from urllib.parse import urlsplit

import boto3

SERVICES = "/apis/serving.kserve.io/v1beta1"
LABEL = "serving.kserve.io/inferenceservice"
_KSERVE_FIELDS = ("minReplicas", "maxReplicas", "deploymentStrategy", "storageUris")


class KServeController:
    def __init__(self, plane):
        self._plane = plane
        self._reported = {}
        self._failures = {}
        self._addresses = {}

    def reconcile(self, pods):
        """Create a pod for each InferenceService, and update its status."""
        by_owner = {}
        for pod in pods:
            for owner in pod["metadata"].get("ownerReferences", ()):
                by_owner[owner["uid"]] = pod
        for service in self._plane.get(f"{SERVICES}/inferenceservices")["items"]:
            meta = service["metadata"]
            if "deletionTimestamp" in meta:
                continue
            if (pod := by_owner.get(meta["uid"])) is None:
                self._create_pod(service)
            elif (status := self._status(pod)) != self._reported.get(meta["uid"]):
                self._reported[meta["uid"]] = status
                path = "{}/namespaces/{namespace}/inferenceservices/{name}".format(SERVICES, **meta)
                self._plane.patch(f"{path}/status", status=status)

    def download(self, pod):
        """Fetch the pod's models using its service account's Secret. Returns False on failure."""
        meta = pod.object["metadata"]
        self._addresses[meta["uid"]] = pod.address
        for storage in json.loads(meta.get("annotations", {}).get("storage", "[]")):
            s3 = self._client(pod)
            uri = urlsplit(storage["uri"])
            listed = s3.list_objects_v2(Bucket=uri.netloc, Prefix=uri.path[1:]).get("Contents")
            if not listed:
                self._failures[meta["uid"]] = f"No model found in {storage['uri']}."
                return False
            for each in listed:
                file = pod.mount(storage["mountPath"]) / each["Key"].removeprefix(uri.path[1:])
                s3.download_file(uri.netloc, each["Key"], file)
        return True

    def _client(self, pod):
        namespace = f"/api/v1/namespaces/{pod.object['metadata']['namespace']}"
        account = self._plane.get(f"{namespace}/serviceaccounts/{pod.spec['serviceAccountName']}")
        [named] = account["secrets"]
        secret = self._plane.get(f"{namespace}/secrets/{named['name']}")
        options = {k.rpartition("/s3-")[2]: v for k, v in secret["metadata"]["annotations"].items()}
        keys = {k.lower(): base64.b64decode(v).decode() for k, v in secret["data"].items()}
        url = f"{'http' if options['usehttps'] == '0' else 'https'}://{options['endpoint']}"
        return boto3.Session(**keys).client("s3", options["region"], endpoint_url=url)

    def _create_pod(self, service):
        meta = service["metadata"]
        predictor = service["spec"]["predictor"]
        spec = {name: value for name, value in predictor.items() if name not in _KSERVE_FIELDS}
        spec["volumes"].append({"name": "models", "emptyDir": {}})
        spec["containers"][0]["volumeMounts"].append({"name": "models", "mountPath": "/mnt/models"})
        owner = {"apiVersion": service["apiVersion"], "kind": service["kind"]}
        owner |= {"name": meta["name"], "uid": meta["uid"], "blockOwnerDeletion": True}
        metadata = {
            "name": f"{meta['name']}-predictor",
            "labels": meta["labels"] | {LABEL: meta["name"]},
            "annotations": {"storage": json.dumps(predictor["storageUris"])},
            "ownerReferences": [owner],
        }
        response = self._plane.http.post(
            f"/api/v1/namespaces/{meta['namespace']}/pods",
            params={"fieldValidation": "Strict"},
            json={"metadata": metadata, "spec": spec},
        )
        assert response.status_code in (201, 409), response.text

    def _status(self, pod):
        """Reports Ready and an address as soon as the pod runs, before the model can answer."""
        uid = pod["metadata"]["uid"]
        if message := self._failures.get(uid):
            failure = {"reason": "ModelLoadFailed", "message": message}
            return {
                "modelStatus": {
                    "transitionStatus": "BlockedByFailedLoad",
                    "lastFailureInfo": failure,
                }
            }
        if pod["status"]["phase"] != "Running":
            return {"modelStatus": {"transitionStatus": "InProgress"}}
        port = pod["spec"]["containers"][0]["ports"][0]["containerPort"]
        return {
            "modelStatus": {"transitionStatus": "UpToDate"},
            "conditions": [{"type": "Ready", "status": "True"}],
            "address": {"url": f"http://{self._addresses[uid]}:{port}"},
        }
