apiVersion: apps/v1
kind: Deployment
metadata:
  name: prefect
spec:
  replicas: 1
  strategy: {type: Recreate}
  selector:
    matchLabels:
      app.kubernetes.io/component: prefect
  template:
    metadata:
      labels:
        app.kubernetes.io/component: prefect
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      volumes:
        - {name: home, persistentVolumeClaim: {claimName: prefect}}
      containers:
        - name: prefect
          image: from-settings
          command: [prefect, server, start, --host, 0.0.0.0, --port, "4200"]
          envFrom:
            - configMapRef: {name: paddock}
            - secretRef: {name: paddock-prefect}
          env:
            - name: PREFECT_SERVER_API_AUTH_STRING
              valueFrom: {secretKeyRef: {name: paddock, key: PREFECT_API_AUTH_STRING}}
            - {name: PREFECT_SERVER_UI_API_URL, value: /api}
            - {name: PREFECT_SERVER_UI_STATIC_DIRECTORY, value: /var/lib/paddock/ui}
            - {name: PREFECT_SERVER_UI_SHOW_PROMOTIONAL_CONTENT, value: "false"}
            - {name: PREFECT_SERVER_DEPLOYMENTS_CONCURRENCY_SLOT_WAIT_SECONDS, value: "3"}
            - {name: PREFECT_SERVER_SERVICES_TASK_RUN_RECORDER_BATCH_SIZE, value: "200"}
            - {name: PREFECT_SERVER_SERVICES_DB_VACUUM_ENABLED, value: "events,flow_runs"}
            - {name: PREFECT_SERVER_SERVICES_DB_VACUUM_RETENTION_PERIOD, value: P7D}
            - {name: PREFECT_SERVER_EVENTS_RETENTION_PERIOD, value: P1D}
            # The default keeps leases in memory, so a restart would leak concurrency slots forever.
            - name: PREFECT_SERVER_CONCURRENCY_LEASE_STORAGE
              value: prefect.server.concurrency.lease_storage.filesystem
          ports:
            - {containerPort: 4200}
          readinessProbe:
            httpGet: {path: /api/health, port: 4200}
          volumeMounts:
            - {name: home, mountPath: /var/lib/paddock}
          resources:
            requests: {cpu: 250m, memory: 512Mi}
            limits: {cpu: "2", memory: 2Gi}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
---
apiVersion: v1
kind: Service
metadata:
  name: prefect
spec:
  selector:
    app.kubernetes.io/component: prefect
  ports:
    - {name: http, port: 4200}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: prefect
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests: {storage: 1Gi}
