# Only the API and the flows send requests to replicas. The workers check their health.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: paddock-replicas
spec:
  podSelector:
    matchLabels:
      app.kubernetes.io/component: replica
  policyTypes: [Ingress, Egress]
  ingress:
    - from:
        - podSelector:
            matchExpressions:
              - {key: app.kubernetes.io/component, operator: In, values: [api, flow, workers]}
      ports:
        - {port: 8080}
  egress:
    # DNS and S3. Add your S3 server's port, and restrict this rule to its address.
    - ports:
        - {port: 53, protocol: UDP}
        - {port: 53}
        - {port: 443}
        - {port: 9000}
---
# Anyone with access to Prefect can run code as Paddock, so only Paddock's pods may connect.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: paddock-prefect
spec:
  podSelector:
    matchLabels:
      app.kubernetes.io/component: prefect
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchExpressions:
              - {key: app.kubernetes.io/component, operator: In, values: [api, flow, workers]}
      ports:
        - {port: 4200}
