# How KServe runs its downloader in Paddock's replicas. Its image and resources stay those of
# KServe's ConfigMap. Kustomize fills in NAMESPACE and BUCKET, so other workloads are not affected.
apiVersion: serving.kserve.io/v1alpha1
kind: ClusterStorageContainer
metadata:
  name: paddock-NAMESPACE
spec:
  supportedUriFormats:
    - prefix: s3://BUCKET/
  supportsMultiModelDownload: true
  container:
    name: storage-initializer
    # The restricted Pod Security Standard requires this, and only KServe's Helm chart sets it.
    securityContext:
      allowPrivilegeEscalation: false
      capabilities: {drop: [ALL]}
      runAsNonRoot: true
