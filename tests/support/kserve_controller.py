"""A stand-in for KServe's controller and for its storage initializer."""

import base64
import json
from urllib.parse import urlsplit

import boto3

SERVICES = "/apis/serving.kserve.io/v1beta1"
LABEL = "serving.kserve.io/inferenceservice"
_OF_KSERVE = ("minReplicas", "maxReplicas", "deploymentStrategy", "storageUris")


class KServeController:
    def __init__(self, plane):
        self._plane, self._reported, self._failures, self._addresses = plane, {}, {}, {}

    def reconcile(self, pods):
        """Give each InferenceService a pod, and report on it."""
        by_owner = {o["uid"]: p for p in pods for o in p["metadata"].get("ownerReferences", ())}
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
        """Fetch the pod's models, with what its service account's Secret says. False on failure."""
        meta = pod.object["metadata"]
        self._addresses[meta["uid"]] = pod.address
        for storage in json.loads(meta.get("annotations", {}).get("storage", "[]")):
            s3, uri = self._client(pod), urlsplit(storage["uri"])
            listed = s3.list_objects_v2(Bucket=uri.netloc, Prefix=uri.path[1:]).get("Contents")
            if not listed:
                self._failures[meta["uid"]] = f"No model found in {storage['uri']}."
                return False
            for each in listed:
                file = pod.mount(storage["mountPath"]) / each["Key"].removeprefix(uri.path[1:])
                s3.download_file(uri.netloc, each["Key"], file)
        return True

    def _client(self, pod):
        home = f"/api/v1/namespaces/{pod.object['metadata']['namespace']}"
        [named] = self._plane.get(f"{home}/serviceaccounts/{pod.spec['serviceAccountName']}")[
            "secrets"
        ]
        secret = self._plane.get(f"{home}/secrets/{named['name']}")
        said = {k.rpartition("/s3-")[2]: v for k, v in secret["metadata"]["annotations"].items()}
        keys = {k.lower(): base64.b64decode(v).decode() for k, v in secret["data"].items()}
        url = f"{'http' if said['usehttps'] == '0' else 'https'}://{said['endpoint']}"
        return boto3.Session(**keys).client("s3", said["region"], endpoint_url=url)

    def _create_pod(self, service):
        meta, predictor = service["metadata"], service["spec"]["predictor"]
        spec = {name: value for name, value in predictor.items() if name not in _OF_KSERVE}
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
        """Ready, with an address, as soon as the pod runs: sooner than the model can answer."""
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
