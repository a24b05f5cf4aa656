global:
  scrape_interval: 5s
  evaluation_interval: 5s

rule_files: [/etc/rules/*.yml]

scrape_configs:
  - job_name: rollcast # for a Prometheus that watches every run, copy this job and leave out `namespaces`
    kubernetes_sd_configs:
      - role: pod
        namespaces: { own_namespace: true }
        selectors: [{ role: pod, label: app.kubernetes.io/part-of=rollcast }]
    relabel_configs:
      - { source_labels: [__meta_kubernetes_pod_container_port_name], regex: http, action: keep }
      - { source_labels: [__meta_kubernetes_namespace], target_label: run }
      - { source_labels: [__meta_kubernetes_pod_container_name], target_label: job }
      - { source_labels: [__meta_kubernetes_pod_name], target_label: instance }
