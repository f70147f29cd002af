# See docs/cluster.md for the full guide. Edit settings.env, then run: kubectl apply -k deploy
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: paddock

resources:
  - rbac.yaml
  - network.yaml
  - prefect.yaml
  - api.yaml
  - workers.yaml

labels:
  - pairs:
      app.kubernetes.io/part-of: paddock
    includeSelectors: true

configMapGenerator:
  - name: paddock
    envs: [fixed.env, settings.env]
    options:
      disableNameSuffixHash: true  # The Jobs of flow runs refer to it by name.

replacements:
  - source: {kind: ConfigMap, name: paddock, fieldPath: data.PADDOCK_IMAGE}
    targets:
      - select: {kind: Deployment}
        fieldPaths: [spec.template.spec.containers.0.image]
      - select: {kind: Deployment, name: paddock-workers}
        fieldPaths: [spec.template.spec.initContainers.0.image]
  - source: {kind: ConfigMap, name: paddock, fieldPath: metadata.namespace}
    targets:
      - select: {kind: ConfigMap, name: paddock}
        fieldPaths: [data.PADDOCK_NAMESPACE]
