apiVersion: apps/v1
kind: Deployment
metadata:
  name: paddock-api
spec:
  replicas: 2
  selector:
    matchLabels:
      app.kubernetes.io/component: api
  template:
    metadata:
      labels:
        app.kubernetes.io/component: api
    spec:
      serviceAccountName: paddock
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      volumes:
        - {name: home, emptyDir: {}}
      containers:
        - name: api
          image: from-settings
          command: [paddock, cluster, api]
          envFrom:
            - configMapRef: {name: paddock}
            - secretRef: {name: paddock}
            - secretRef: {name: paddock-s3}
          ports:
            - {containerPort: 8400}
          readinessProbe:
            httpGet: {path: /health/live, port: 8400}
            timeoutSeconds: 10
          livenessProbe:
            httpGet: {path: /health/live, port: 8400}
            initialDelaySeconds: 120
            timeoutSeconds: 10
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
  name: paddock-api
spec:
  selector:
    app.kubernetes.io/component: api
  ports:
    - {name: http, port: 8400}
