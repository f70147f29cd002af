"""Explains why Kubernetes did not create a pod, or KServe its Deployment."""

import re

from kubernetes.utils import parse_quantity

from domain.deployment.resources import Problem

_OBJECT_NAME = re.compile(r'^.*?(pods|jobs\.batch) "[^"]*" is forbidden: ')  # new at each attempt
_QUOTA = re.compile(r"exceeded quota: .*requested: (\S+), used: \S+, limited: (\S*\w)")
# The API server's errors that a controller's own retry usually gets past.
_TRANSIENT = re.compile(
    "Internal error occurred|Operation cannot be fulfilled|already exists|status unknown for quota"
    "|unable to handle the request|too many requests|connection refused|etcdserver"
    "|timeout|timed out|deadline exceeded",
    re.IGNORECASE,
)
_POD_SIZE = "A GPU pod's size is cpus and host_memory_gb in gpu_classes."
_REMEDIES = {
    "ClusterStorageContainer|storage container": (
        "Apply Paddock's manifests, with the same s3_bucket: `kubectl apply -k deploy`."
    ),
    'violates PodSecurity.*"storage-initializer"': (
        "Restore the securityContext in deploy/downloader.yaml, and apply the manifests."
    ),
    "violates PodSecurity": "Exempt Paddock's pods from whatever adds that container or volume.",
    "RuntimeClass": "Correct runtime_class in gpu_classes. `kubectl get runtimeclass` lists them.",
    "quota": f"Raise the namespace's ResourceQuota. {_POD_SIZE}",
    "usage per|request ratio|must be less than or equal to": (
        f"Change the namespace's LimitRange. {_POD_SIZE}"
    ),
    "service account": "Apply Paddock's manifests: `kubectl apply -k deploy`.",
}
_OTHERWISE = "`paddock doctor` checks the cluster's set-up."


def refusal(what: str, message: str) -> Problem:
    """`what` is the start of the cause, and `message` the cluster's own."""
    message = _OBJECT_NAME.sub("", message).strip().rstrip(".")
    remedies = (remedy for pattern, remedy in _REMEDIES.items() if re.search(pattern, message))
    return Problem(
        cause=f"{what}: {message}.",
        remedy=next(remedies, _OTHERWISE),
        permanent=not (_TRANSIENT.search(message) or _fits_quota_alone(message)),
    )


def _fits_quota_alone(message: str) -> bool:
    """If so, the pod starts when other pods end."""
    found = _QUOTA.search(message)
    if found is None:
        return False
    requested, limited = (dict(each.split("=") for each in s.split(",")) for s in found.groups())
    return all(parse_quantity(requested[name]) <= parse_quantity(limited[name]) for name in limited)
