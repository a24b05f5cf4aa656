# Only the run's own pods reach its sockets. What they may reach is left open, for simulators and trackers.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: { name: rollcast }
spec:
  podSelector:
    matchLabels: { app.kubernetes.io/part-of: rollcast }
  policyTypes: [Ingress]
  ingress:
    - from: # on any port, since a replica picks a free one
        - podSelector:
            matchLabels: { app.kubernetes.io/part-of: rollcast }
    - from: # metrics, for the component's Prometheus or the cluster's
        - podSelector:
            matchLabels: { app: rollcast-prometheus }
        - namespaceSelector:
            matchLabels: { kubernetes.io/metadata.name: monitoring }
      ports: [{ port: 8080 }]
