# Only the API and the flows use replicas. The workers check that they answer.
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
    # Names, and the bucket. Add your S3 server's port, and narrow this to its address.
    - ports:
        - {port: 53, protocol: UDP}
        - {port: 53}
        - {port: 443}
        - {port: 9000}
---
# Whoever reaches Prefect can run code as Paddock.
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
