# docker compose -f docker-compose.yml -f deploy/compose.gpu.yml up --build --scale env-server=8
x-gpu: &gpu
  build:
    args: { TORCH_SOURCE: "" }
  environment:
    ROLLCAST_DEVICE: cuda
  deploy:
    resources:
      reservations:
        devices:
          - { driver: nvidia, count: 1, capabilities: [gpu] }

services:
  learner: *gpu
  inference: *gpu
