# The API and the flows start and stop replicas, and read pod status and logs to explain failures.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: paddock
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: paddock
rules:
  - apiGroups: [serving.kserve.io]
    resources: [inferenceservices]
    verbs: [create, get, list, delete]
  - apiGroups: [""]
    resources: [pods]
    verbs: [list]
  - apiGroups: [""]
    resources: [pods/log]
    verbs: [get]
  - apiGroups: [""]
    resources: [serviceaccounts]
    resourceNames: [paddock-replica]
    verbs: [get]  # for `paddock doctor`
  - apiGroups: [""]
    resources: [persistentvolumeclaims]
    verbs: [get]  # to mount the cache only once it is bound
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: paddock
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: paddock}
subjects:
  - {kind: ServiceAccount, name: paddock}
---
# The workers create a Job for each flow run, and stop an idle replica when a run needs its GPU.
# They also list the replicas, to check whether `reconcile` has work.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: paddock-workers
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: paddock-workers
rules:
  - apiGroups: [batch]
    resources: [jobs]
    verbs: [create, get, list, watch, delete]
  - apiGroups: [""]
    resources: [pods]
    verbs: [get, list, watch]
  - apiGroups: [""]
    resources: [pods/log]
    verbs: [get]
  - apiGroups: [serving.kserve.io]
    resources: [inferenceservices]
    verbs: [get, list, delete]
  - apiGroups: [""]
    resources: [events]
    verbs: [list]  # Only an event says why a Job has no pod.
  - apiGroups: [""]
    resources: [persistentvolumeclaims]
    verbs: [get]  # to mount the cache only once it is bound
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: paddock-workers
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: paddock-workers}
subjects:
  - {kind: ServiceAccount, name: paddock-workers}
---
# The only cluster-wide permission. Only `paddock doctor` uses it, to count GPUs.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: paddock-count-gpus
rules:
  - apiGroups: [""]
    resources: [nodes]
    verbs: [list]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: paddock-count-gpus
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: paddock-count-gpus}
subjects:
  - {kind: ServiceAccount, name: paddock}
---
# Replicas have no permissions. KServe passes this Secret to the container that downloads their models.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: paddock-replica
automountServiceAccountToken: false
secrets:
  - name: paddock-s3
