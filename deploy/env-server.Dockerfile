# The env server, without torch. Build from the repository's root.
FROM python:3.11.11-slim-bookworm

WORKDIR /src
COPY deploy/env-server.txt deploy/
COPY constraints.txt ./
RUN pip install --no-cache-dir -c constraints.txt -r deploy/env-server.txt
RUN useradd --uid 1000 --create-home rollcast && install -d -o rollcast /keys /state /work
COPY . .
RUN pip install --no-cache-dir --no-deps .

# Simulators to add, such as "ale-py opencv-python-headless" or "gymnasium[mujoco]".
ARG SIMULATORS=""
RUN pip install --no-cache-dir -c constraints.txt -r deploy/env-server.txt $SIMULATORS

ENV ROLLCAST_IMAGE=env-server
USER 1000
WORKDIR /work
ENTRYPOINT ["rollcast"]
CMD ["env-server"]
