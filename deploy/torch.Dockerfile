# The learner, inference and the evaluator. Build from the repository's root.
FROM python:3.11.11-slim-bookworm

# pip's options for finding torch. The default gives the CPU image. Empty gives the CUDA image:
# that build of torch brings its own CUDA libraries, so the host needs only a driver.
ARG TORCH_SOURCE="--extra-index-url https://download.pytorch.org/whl/cpu"
# Only the evaluator needs simulators.
ARG SIMULATORS=""

WORKDIR /src
COPY constraints.txt ./
RUN pip install --no-cache-dir -c constraints.txt $TORCH_SOURCE torch
COPY . .
RUN pip install --no-cache-dir -c constraints.txt . $SIMULATORS

RUN useradd --uid 1000 --create-home rollcast && install -d -o rollcast /keys /runs /work
USER 1000
WORKDIR /work
ENTRYPOINT ["rollcast"]
