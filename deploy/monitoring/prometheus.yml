# Compose's DNS gives one address for each container of a service, so scaled replicas are found.
global:
  scrape_interval: 2s
  evaluation_interval: 2s

rule_files: [alerts.yml]

scrape_configs:
  - job_name: rollcast
    dns_sd_configs: [{ names: [learner, inference, env-server, serve], type: A, port: 8080, refresh_interval: 5s }]
    relabel_configs:
      - { source_labels: [__meta_dns_name], target_label: job }
      - { target_label: run, replacement: compose }
