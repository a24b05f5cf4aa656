# The rules and the dashboard, for the `monitoring` component. Grafana's sidecar finds the second by its label.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
configMapGenerator:
  - { name: rollcast-alerts, files: [alerts.yml] }
  - name: rollcast-dashboard
    files: [grafana/dashboards/rollcast.json]
    options: { disableNameSuffixHash: true, labels: { grafana_dashboard: "1" } }
