apiVersion: 1
providers:
  - { name: Rollcast, type: file, options: { path: /etc/grafana/dashboards } }
