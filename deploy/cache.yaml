# Paddock's own models and vLLM's compiled kernels. Until this claim is bound, pods run without it.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: paddock-cache
spec:
  # storageClassName: NAME  # Set this if the default class cannot be shared between nodes.
  accessModes: [ReadWriteMany]
  resources:
    requests: {storage: 50Gi}
