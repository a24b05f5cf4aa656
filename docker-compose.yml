# docker compose up --scale env-server=8
# docs/deployment.md explains the variables, the GPU override and the monitoring profile.
name: rollcast

x-service: &service
  init: true
  restart: on-failure:10
  environment: &environment
    ROLLCAST_KEY: /keys/run.key
    ROLLCAST_HTTP: 0.0.0.0:8080
    ROLLCAST_LOG_FORMAT: ${LOG_FORMAT:-text}
  healthcheck:
    test: [CMD, python, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:8080/healthz', timeout=4)"]
    interval: 5s
    timeout: 5s
    start_period: 60s

x-worker: &worker
  <<: *service
  volumes: [keys:/keys:ro]
  depends_on:
    learner: { condition: service_healthy } # by then it has made the key

x-torch-image: &torch-image
  context: .
  dockerfile: deploy/torch.Dockerfile

services:
  learner:
    <<: *service
    build: *torch-image
    command: [learner, "${ENV_ID:-CartPole-v1}", --out, "/runs/${RUN:-run}", --bind, "0.0.0.0:5555", --create-key, --linger, "10"]
    environment:
      <<: *environment
      ROLLCAST_STEPS: ${STEPS:-}
      ROLLCAST_SET: ${SETTINGS:-env.count=32 env.group_size=4 eval.every_steps=50k}
    volumes: [keys:/keys, runs:/runs]
    stop_grace_period: 2m # an update, and then a checkpoint

  inference:
    <<: *worker
    build: *torch-image
    command: [inference, --learner, "learner:5555", --patience, 2m]

  env-server:
    <<: *worker
    build:
      context: .
      dockerfile: deploy/env-server.Dockerfile
      args: { SIMULATORS: "${SIMULATORS:-}" }
    command: [env-server, --learner, "learner:5555", --patience, 2m]

  evaluator:
    build:
      <<: *torch-image
      args: { SIMULATORS: "${SIMULATORS:-}" }
    command: [eval, "/runs/${RUN:-run}", --watch]
    init: true
    restart: on-failure:10
    volumes: [runs:/runs]
    depends_on:
      inference: { condition: service_healthy } # by then the learner has opened the run

  prometheus:
    profiles: [monitoring]
    image: prom/prometheus:v3.5.0
    volumes: [./deploy/monitoring/prometheus.yml:/etc/prometheus/prometheus.yml:ro]
    ports: [127.0.0.1:9090:9090]

  grafana:
    profiles: [monitoring]
    image: grafana/grafana:12.1.0
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/rollcast.json
    volumes:
      - ./deploy/monitoring/grafana/provisioning:/etc/grafana/provisioning:ro
      - ./deploy/monitoring/grafana/dashboards:/etc/grafana/dashboards:ro
    ports: [127.0.0.1:3000:3000]

volumes:
  keys:
  runs:
