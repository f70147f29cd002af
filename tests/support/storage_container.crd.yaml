# A stand-in for KServe's CRD of this kind: its own fields, with the container left unchecked.
# The API server checks the container once it is part of a Deployment.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: clusterstoragecontainers.serving.kserve.io
spec:
  group: serving.kserve.io
  names: {kind: ClusterStorageContainer, plural: clusterstoragecontainers}
  scope: Cluster
  versions:
    - name: v1alpha1
      served: true
      storage: true
      schema:
        openAPIV3Schema:
          type: object
          properties:
            spec:
              type: object
              required: [container, supportedUriFormats]
              properties:
                container: {type: object, x-kubernetes-preserve-unknown-fields: true}
                supportedUriFormats:
                  type: array
                  items: {type: object, properties: {prefix: {type: string}}}
                supportsMultiModelDownload: {type: boolean, default: false}
                workloadType: {type: string, default: initContainer}
