# docker compose up --scale env-server=8
# docs/deployment.md explains the variables, the GPU override and the profiles.
name: rollcast

# Compose would restart a service after a permanent error too, so `rollcast supervise` restarts them instead.
x-service: &service
  init: true
  entrypoint: [sh, /src/deploy/compose/start.sh]
  environment:
    STATE: /state
    ROLLCAST_HTTP: 0.0.0.0:8080
  volumes: [state:/state:ro]
  depends_on:
    setup: { condition: service_completed_successfully }
  healthcheck:
    test: [CMD, python, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:8080/healthz', timeout=4)"]
    interval: 5s
    timeout: 5s
    start_period: 60s

x-torch-image: &torch-image
  context: .
  dockerfile: deploy/torch.Dockerfile

x-torch-image-with-simulators: &torch-image-with-simulators
  <<: *torch-image
  args: { SIMULATORS: "${SIMULATORS:-}" }

services:
  setup:
    build: *torch-image-with-simulators
    init: true
    entrypoint: [sh, /src/deploy/compose/setup.sh]
    environment:
      STATE: /state
      ROLLCAST_ENV: ${ENV_ID:-}
      ROLLCAST_STEPS: ${STEPS:-}
      ROLLCAST_SET: ${SETTINGS:-}
      ROLLCAST_OUT: /runs/${RUN:-run}
      ROLLCAST_LOG_FORMAT: ${LOG_FORMAT:-text}
    volumes: [state:/state, runs:/runs:ro, "${CODE:-./deploy/compose/no-code}:/work:ro"]

  learner:
    <<: *service
    build: *torch-image
    command: [learner, --bind, "0.0.0.0:5555", --linger, "5"] # long enough for Prometheus to see the end
    volumes: [state:/state, runs:/runs]
    stop_grace_period: 2m # an update, and then a checkpoint

  inference:
    <<: *service
    build: *torch-image
    command: [inference, --learner, "learner:5555"]

  env-server:
    <<: *service
    build:
      context: .
      dockerfile: deploy/env-server.Dockerfile
      args: { SIMULATORS: "${SIMULATORS:-}" }
    command: [env-server, --learner, "learner:5555"]

  evaluator:
    <<: *service
    build: *torch-image-with-simulators
    command: [eval, --watch]
    volumes: [state:/state:ro, runs:/runs]
    healthcheck: { disable: true }

  serve:
    <<: *service
    profiles: [serving]
    build: *torch-image
    command: [serve, --watch]
    volumes: [state:/state:ro, runs:/runs:ro]
    ports: ["127.0.0.1:${SERVE_PORT:-8000}:8080"]
    restart: on-failure
    stop_grace_period: 20s

  prometheus:
    profiles: [monitoring]
    image: prom/prometheus:v3.5.0
    volumes:
      - ./deploy/monitoring/prometheus.yml:/etc/prometheus/prometheus.yml:ro
      - ./deploy/monitoring/alerts.yml:/etc/prometheus/alerts.yml:ro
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
  state:
  runs:
