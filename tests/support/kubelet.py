"""A stand-in for a node, which runs the API server's pods as Docker containers.

It honours commands, variables, users, security contexts, memory limits, volumes, headless services, probes of
readiness, grace periods and restarts. It does not enforce network policies, and serves no `kubectl exec`.
"""

import base64
import contextlib
import json
import os
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor

from tests.support.cluster import get
from tests.support.programs import attempt, docker

NODE = "test-node"
SANDBOX_IMAGE = "python:3.11.11-slim-bookworm"


class Pod:
    """As under a real kubelet, a sandbox container holds the address that the others share."""

    def __init__(self, node, manifest):
        self._node = node
        self.spec = manifest["spec"]
        self.labels = manifest["metadata"].get("labels", {})
        self.namespace = manifest["metadata"]["namespace"]
        self.path = f"namespaces/{self.namespace}/pods/{manifest['metadata']['name']}"
        self._sandbox = f"{node.name}-{manifest['metadata']['uid']}"
        self.address = None
        self.ready = False
        self.leaving = False

    def container(self, name):
        return f"{self._sandbox}-{name}"

    def restarts(self, name):
        return int(docker("inspect", "--format", "{{.RestartCount}}", self.container(name)))

    def log(self, name):
        done = attempt(["docker", "logs", self.container(name)])
        return done.stdout + done.stderr

    def start(self):
        volumes = {volume["name"]: self._volume(volume) for volume in self.spec.get("volumes", [])}
        flags = [f"--volume={folder}:/volumes/{name}" for name, folder in volumes.items()]
        flags += [f"--network={self._node.network(self.namespace)}"]
        for service in self._node.api.items(f"namespaces/{self.namespace}/services"):
            if service["spec"]["selector"].items() <= self.labels.items():
                flags.append(f"--network-alias={service['metadata']['name']}")
        self._run(self._sandbox, *flags, SANDBOX_IMAGE, "sleep", "infinity")
        if group := self.spec["securityContext"].get("fsGroup"):
            docker("exec", self._sandbox, "chgrp", "-R", group, "/volumes")
        [details] = json.loads(docker("inspect", self._sandbox))
        [self.address] = [network["IPAddress"] for network in details["NetworkSettings"]["Networks"].values()]
        for container in self.spec["containers"]:
            self._start_container(container, volumes)
        self._report()

    def probe(self):
        ready = True
        for container in self.spec["containers"]:
            ports = {port["name"]: port["containerPort"] for port in container.get("ports", [])}
            for kind in container.keys() & {"startupProbe", "livenessProbe", "readinessProbe"}:
                request = container[kind]["httpGet"]
                ready &= get(f"{self.address}:{ports[request['port']]}", request["path"])[0] == 200
        if ready != self.ready:
            self.ready = ready
            self._report()

    def stop(self):
        containers = [self.container(container["name"]) for container in self.spec["containers"]]
        docker("stop", "-t", self.spec["terminationGracePeriodSeconds"], *containers)
        docker("kill", self._sandbox)
        self._node.api.request("DELETE", self.path, {"gracePeriodSeconds": 0})

    def _start_container(self, container, volumes):
        security = self.spec["securityContext"] | container["securityContext"]
        flags = [
            "--restart=always",
            f"--network=container:{self._sandbox}",
            f"--user={security['runAsUser']}",
        ]
        flags += [f"--group-add={security['fsGroup']}"] if "fsGroup" in security else []
        flags += [f"--cap-drop={name}" for name in security["capabilities"]["drop"]]
        flags += ["--read-only"] * security["readOnlyRootFilesystem"]
        flags += ["--security-opt=no-new-privileges"] * (not security["allowPrivilegeEscalation"])
        if memory := container["resources"].get("limits", {}).get("memory"):
            flags.append(f"--memory={memory.removesuffix('i')}")
        for mount in container["volumeMounts"]:
            access = "ro" if mount.get("readOnly") else "rw"
            flags.append(f"--volume={volumes[mount['name']]}:{mount['mountPath']}:{access}")
        for source in container.get("envFrom", []):
            variables = self._get("configmaps", source["configMapRef"]["name"])["data"]
            flags += [f"--env={name}={value}" for name, value in variables.items()]
        flags += [f"--env={variable['name']}={variable['value']}" for variable in container.get("env", [])]
        command = container.get("command", [])
        flags += [f"--entrypoint={word}" for word in command[:1]]
        words = [*command[1:], *container.get("args", [])]
        self._run(self.container(container["name"]), *flags, container["image"], *words)

    def _volume(self, volume):
        name, files, mode = f"{self._sandbox}-{volume['name']}", {}, 0
        if claim := volume.get("persistentVolumeClaim"):
            name = self._get("persistentvolumeclaims", claim["claimName"])["metadata"]["uid"]
        elif source := volume.get("configMap"):
            data, mode = self._get("configmaps", source["name"])["data"], source["defaultMode"]
            files = {file: text.encode() for file, text in data.items()}
        elif source := volume.get("secret"):
            data, mode = self._get("secrets", source["secretName"])["data"], source["defaultMode"]
            files = {file: base64.b64decode(text) for file, text in data.items()}
        folder = self._node.folder / name
        folder.mkdir(exist_ok=True)
        folder.chmod(0o777)
        for file, content in files.items():
            (folder / file).write_bytes(content)
            (folder / file).chmod(mode)
        return folder

    def _get(self, kind, name):
        return self._node.api.request("GET", f"namespaces/{self.namespace}/{kind}/{name}")

    def _run(self, name, *words):
        self._node.callback(attempt, ["docker", "rm", "--force", name])
        docker("run", "--detach", "--name", name, *words)

    def _report(self):
        conditions = [{"type": "Ready", "status": str(self.ready)}]
        status = {"phase": "Running", "conditions": conditions}
        self._node.api.request("PATCH", f"{self.path}/status", {"status": status})


class Node(contextlib.ExitStack):
    def __init__(self, api, folder):
        super().__init__()
        self.api, self.folder = api, folder
        self.name = f"rollcast-test-{uuid.uuid4().hex[:6]}"
        self.pods = {}
        self._networks = set()
        self._closing = threading.Event()
        self._threads = ThreadPoolExecutor(8)
        api.request("POST", "nodes", {"metadata": {"name": NODE}})
        owner = f"{os.getuid()}:{os.getgid()}"
        self.callback(
            docker, "run", "--rm", f"--volume={folder}:/v", SANDBOX_IMAGE, "chown", "-R", owner, "/v"
        )
        self._jobs = [self._threads.submit(self._keep_up)]

    def __exit__(self, *details):
        self._closing.set()
        self._threads.shutdown()
        for pod in self.pods.values():
            for container in pod.spec["containers"]:
                print(f"--- {pod.path}, {container['name']}\n{pod.log(container['name'])[-2000:]}")
        return super().__exit__(*details)

    def running(self, namespace, app):
        for job in self._jobs:
            if job.done():
                job.result()  # raises what went wrong in it
        pods = [pod for pod in list(self.pods.values()) if pod.address and not pod.leaving]
        return [pod for pod in pods if (pod.namespace, pod.labels.get("app")) == (namespace, app)]

    def network(self, namespace):
        if (name := f"{self.name}-{namespace}") not in self._networks:
            docker("network", "create", "--internal", name)
            self._networks.add(name)
            self.callback(docker, "network", "rm", name)
        return name

    def _keep_up(self):
        while not self._closing.wait(0.5):
            for manifest in self.api.items("pods"):
                self._follow(manifest)

    def _follow(self, manifest):
        metadata = manifest["metadata"]
        pod = self.pods.get(metadata["uid"])
        if pod is None and "deletionTimestamp" not in metadata:
            pod = Pod(self, manifest)
            binding = {"metadata": {"name": metadata["name"]}, "target": {"name": NODE}}
            if self.api.request("POST", f"{pod.path}/binding", binding):
                pod.start()
                self.pods[metadata["uid"]] = pod
        elif pod is None or pod.leaving:
            return
        elif "deletionTimestamp" in metadata:
            pod.leaving = True
            self._jobs.append(self._threads.submit(pod.stop))
        else:
            pod.probe()
