# See docs/cluster.md for the full guide. Edit settings.env, then run: kubectl apply -k deploy
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: paddock

resources:
  - rbac.yaml
  - network.yaml
  - downloader.yaml
  - cache.yaml
  - prefect.yaml
  - api.yaml
  - workers.yaml

labels:
  - pairs:
      app.kubernetes.io/part-of: paddock
    includeSelectors: true

configMapGenerator:
  - name: paddock
    literals: [PADDOCK_CPU_IMAGE=]  # for a settings.env without it
  - name: paddock
    behavior: merge
    envs: [fixed.env, settings.env]
generatorOptions:
  disableNameSuffixHash: true  # The Jobs of flow runs refer to the ConfigMap by name.

replacements:
  # The Deployments get the CPU image. If that is empty, so is their annotation, and they get the other.
  - source: {kind: ConfigMap, name: paddock, fieldPath: data.PADDOCK_CPU_IMAGE}
    targets:
      - select: {kind: Deployment}
        fieldPaths: [spec.template.spec.containers.0.image, metadata.annotations.cpu-image]
        options: {create: true}
  - source: {kind: ConfigMap, name: paddock, fieldPath: data.PADDOCK_IMAGE}
    targets:
      - select: {kind: Deployment, annotationSelector: cpu-image=}
        fieldPaths: [spec.template.spec.containers.0.image]
  - source: {kind: Deployment, name: paddock-workers, fieldPath: spec.template.spec.containers.0.image}
    targets:
      - select: {kind: Deployment, name: paddock-workers}
        fieldPaths: [spec.template.spec.initContainers.0.image]
  - source: {kind: ConfigMap, name: paddock, fieldPath: metadata.namespace}
    targets:
      - select: {kind: ConfigMap, name: paddock}
        fieldPaths: [data.PADDOCK_NAMESPACE]
      - select: {kind: ClusterStorageContainer}
        fieldPaths: [metadata.name]
        options: {delimiter: "-", index: 1}
  - source: {kind: ConfigMap, name: paddock, fieldPath: data.PADDOCK_S3_BUCKET}
    targets:
      - select: {kind: ClusterStorageContainer}
        fieldPaths: [spec.supportedUriFormats.0.prefix]
        options: {delimiter: /, index: 2}
