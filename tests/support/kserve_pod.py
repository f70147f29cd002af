"""The pod template that KServe 0.20 makes of a custom predictor, with its stock settings.

Each function names the file of KServe's `pkg/` whose behaviour it follows.
"""

import copy
import posixpath

LABEL = "serving.kserve.io/inferenceservice"
INITIALIZER_IMAGE = "kserve/storage-initializer:v0.20.0"
STORAGE_CONTAINERS = "/apis/serving.kserve.io/v1alpha1/clusterstoragecontainers"

_DEFAULT_RESOURCES = {"cpu": "1", "memory": "2Gi"}
_NOT_POD_FIELDS = (
    *("minReplicas", "maxReplicas", "deploymentStrategy"),
    *("storageUris", "storageContainerName"),
)


class ReconcileError(Exception):
    pass


def pod_template(plane, service):
    """controller/v1beta1/inferenceservice/components/predictor.go"""
    meta = service["metadata"]
    predictor = copy.deepcopy(service["spec"]["predictor"])
    spec = {name: value for name, value in predictor.items() if name not in _NOT_POD_FIELDS}
    main = spec["containers"][0]
    _apply_defaults(main)
    main.setdefault("env", []).append({"name": "INFERENCE_SERVICE_NAME", "value": meta["name"]})
    if uris := predictor.get("storageUris"):
        overrides = _storage_container(plane, predictor.get("storageContainerName"), uris[0]["uri"])
        initializer = _inject_initializer(spec, uris, meta["annotations"])
        initializer["env"] = _credentials(plane, meta["namespace"], spec["serviceAccountName"])
        initializer |= overrides
    labels = {
        LABEL: meta["name"],
        "component": "predictor",
        "app": f"isvc.{meta['name']}-predictor",
    }
    metadata = {"labels": meta["labels"] | labels, "annotations": meta["annotations"]}
    return {"metadata": metadata, "spec": spec}


def _apply_defaults(container):
    """apis/serving/v1beta1/inference_service_defaults.go. Limits do not follow the requests."""
    resources = container.setdefault("resources", {})
    for kind in ("requests", "limits"):
        resources[kind] = _DEFAULT_RESOURCES | resources.get(kind, {})


def _storage_container(plane, name, uri):
    """webhook/admission/pod/storage_initializer_injector.go. The stock one overrides nothing."""
    if name is None:
        return {}
    found = plane.http.get(f"{STORAGE_CONTAINERS}/{name}")
    error = f'failed to get storage container spec: ClusterStorageContainer "{name}"'
    if found.status_code == 404:
        raise ReconcileError(f"{error} not found")
    spec = found.json()["spec"]
    if not any(uri.startswith(each["prefix"]) for each in spec["supportedUriFormats"]):
        raise ReconcileError(f'{error} does not support storageUri "{uri}"')
    if not spec["supportsMultiModelDownload"]:
        raise ReconcileError(
            "fails to create NewRawKubeReconciler for predictor: storage container "
            f'"{spec["container"]["name"]}" does not support multi-model download'
        )
    return spec["container"]


def _inject_initializer(spec, uris, annotations):
    """utils/storage.go. The container has no security context."""
    folder = posixpath.commonpath([each["mountPath"] for each in uris])
    mount = {"name": folder.strip("/").replace("/", "-"), "mountPath": folder}
    read_only = annotations.get("storage.kserve.io/readonly") != "false"
    initializer = {
        "name": "storage-initializer",
        "image": INITIALIZER_IMAGE,
        "args": [part for each in uris for part in (each["uri"], each["mountPath"])],
        "terminationMessagePolicy": "FallbackToLogsOnError",
        "resources": {
            "requests": {"cpu": "100m", "memory": "100Mi"},
            "limits": {"cpu": "1", "memory": "1Gi"},
        },
        "volumeMounts": [mount],
    }
    spec.setdefault("initContainers", []).append(initializer)
    spec.setdefault("volumes", []).append({"name": mount["name"], "emptyDir": {}})
    spec["containers"][0].setdefault("volumeMounts", []).append(mount | {"readOnly": read_only})
    return initializer


def _credentials(plane, namespace, account):
    """credentials/, and its s3/. A missing Secret is skipped."""
    path = f"/api/v1/namespaces/{namespace}"
    variables = []
    for named in plane.http.get(f"{path}/serviceaccounts/{account}").json().get("secrets", ()):
        secret = plane.http.get(f"{path}/secrets/{named['name']}").json()
        if "AWS_SECRET_ACCESS_KEY" not in secret.get("data", {}):
            continue
        for key in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
            reference = {"secretKeyRef": {"name": named["name"], "key": key}}
            variables.append({"name": key, "valueFrom": reference})
        notes = secret["metadata"].get("annotations", {})
        if endpoint := notes.get("serving.kserve.io/s3-endpoint"):
            scheme = "http" if notes.get("serving.kserve.io/s3-usehttps") == "0" else "https"
            variables.append({"name": "S3_ENDPOINT", "value": endpoint})
            variables.append({"name": "AWS_ENDPOINT_URL", "value": f"{scheme}://{endpoint}"})
        if region := notes.get("serving.kserve.io/s3-region"):
            variables.append({"name": "AWS_DEFAULT_REGION", "value": region})
    return variables
