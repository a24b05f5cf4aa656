# One image for every role, with your code in it. Your folder is the context:
#   docker build -f deploy/own-env.Dockerfile -t rollcast-own-env examples/custom
ARG BASE=rollcast-torch
FROM $BASE

COPY . /work/
USER root
RUN if [ -f requirements.txt ]; then pip install --no-cache-dir -c /src/constraints.txt -r requirements.txt; fi
USER 1000
