# Compose's DNS gives one address for each container of a service, so scaled replicas are found.
global:
  scrape_interval: 2s

scrape_configs:
  - job_name: learner
    dns_sd_configs: [{ names: [learner], type: A, port: 8080, refresh_interval: 5s }]
  - job_name: inference
    dns_sd_configs: [{ names: [inference], type: A, port: 8080, refresh_interval: 5s }]
  - job_name: env-server
    dns_sd_configs: [{ names: [env-server], type: A, port: 8080, refresh_interval: 5s }]
