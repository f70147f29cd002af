apiVersion: apps/v1
kind: Deployment
metadata:
  name: paddock-workers
spec:
  # Run only one pod at a time: a new pod takes over the runs of the previous one.
  replicas: 1
  strategy: {type: Recreate}
  selector:
    matchLabels:
      app.kubernetes.io/component: workers
  template:
    metadata:
      labels:
        app.kubernetes.io/component: workers
    spec:
      serviceAccountName: paddock-workers
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      volumes:
        - {name: home, emptyDir: {}}
      initContainers:
        - name: install
          image: from-settings
          command: [paddock, cluster, install]
          envFrom:
            - configMapRef: {name: paddock}
            - secretRef: {name: paddock}
            - secretRef: {name: paddock-s3}
          volumeMounts:
            - {name: home, mountPath: /var/lib/paddock}
          resources:
            requests: {cpu: 250m, memory: 512Mi}
            limits: {cpu: "2", memory: 2Gi}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
      containers:
        - name: workers
          image: from-settings
          command: [paddock, cluster, workers]
          envFrom:
            - configMapRef: {name: paddock}
            - secretRef: {name: paddock}
            - secretRef: {name: paddock-s3}
          env:
            # With these two variables, Prefect needs no permissions outside the namespace.
            - name: PREFECT_INTEGRATIONS_KUBERNETES_OBSERVER_NAMESPACES
              valueFrom: {fieldRef: {fieldPath: metadata.namespace}}
            - name: PREFECT_INTEGRATIONS_KUBERNETES_CLUSTER_UID
              valueFrom: {fieldRef: {fieldPath: metadata.namespace}}
            # Jobs read Prefect's password from the Secret, so it is not in their manifests.
            - name: PREFECT_INTEGRATIONS_KUBERNETES_WORKER_API_AUTH_STRING_SECRET_NAME
              value: paddock
            - name: PREFECT_INTEGRATIONS_KUBERNETES_WORKER_API_AUTH_STRING_SECRET_KEY
              value: PREFECT_API_AUTH_STRING
          volumeMounts:
            - {name: home, mountPath: /var/lib/paddock}
          resources:
            requests: {cpu: 250m, memory: 512Mi}
            limits: {cpu: "2", memory: 2Gi}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
