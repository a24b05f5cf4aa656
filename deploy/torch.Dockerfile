# The learner, inference, the evaluator and `serve`. Build from the repository's root.
FROM python:3.11.11-slim-bookworm

# pip's options for finding torch. The default gives the CPU image. Empty gives the CUDA image:
# that build of torch brings its own CUDA libraries, so the host needs only a driver.
ARG TORCH_SOURCE="--extra-index-url https://download.pytorch.org/whl/cpu"

WORKDIR /src
COPY constraints.txt ./
RUN pip install --no-cache-dir -c constraints.txt $TORCH_SOURCE torch
RUN useradd --uid 1000 --create-home rollcast && install -d -o rollcast /keys /runs /state /work
COPY . .
RUN pip install --no-cache-dir -c constraints.txt '.[serve]'

# Only the evaluator needs simulators. They come last, since a change to an ARG repeats every later step.
ARG SIMULATORS=""
RUN pip install --no-cache-dir -c constraints.txt -r deploy/env-server.txt $SIMULATORS

# GKE mounts the GPU's driver there, and leaves it to the image to say so.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64
ENV ROLLCAST_IMAGE=torch
USER 1000
WORKDIR /work
ENTRYPOINT ["rollcast"]
