# A Prometheus for this namespace, with the alert rules, and the dashboard for your Grafana.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources: [prometheus.yaml, ../../../monitoring]
configMapGenerator:
  - { name: rollcast-prometheus, files: [prometheus.yml] }
