"""The deployment files, run on network namespaces that stand in for containers and hosts."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import time
import urllib.parse
from pathlib import Path

import pytest
import yaml

from benchmarks import runs
from benchmarks.hosts import why_no_hosts
from benchmarks.runs import ROOT
from rollcast_config.files import read_settings
from rollcast_runtime.runfolder import read_json
from tests.support.cluster import get

pytestmark = [pytest.mark.deploy, pytest.mark.timeout(1200)]

COMPOSE = yaml.safe_load((ROOT / "docker-compose.yml").read_text())["services"]
MONITORING = ROOT / "deploy/monitoring"


def tool(name, *arguments):
    if not shutil.which(name):
        pytest.skip(f"{name} is not installed: see .ci/install-tools")
    return [name, *map(str, arguments)]


def output(command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **{"cwd": ROOT, **options})
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def interpolate(text, **variables):
    return re.sub(r"\$\{(\w+):-([^}]*)\}", lambda match: variables.get(match[1], match[2]), str(text))


@pytest.fixture(scope="module")
def images(tmp_path_factory):
    """For each Dockerfile, a virtual environment made by its own COPY and pip lines, and its entry point."""
    if reason := why_no_hosts():
        pytest.skip(reason)
    built, ignored = {}, [line.removeprefix("**/") for line in (ROOT / ".dockerignore").read_text().split()]
    for dockerfile in {service["build"]["dockerfile"] for service in COMPOSE.values() if "build" in service}:
        folder = tmp_path_factory.mktemp("image")
        output([sys.executable, "-m", "venv", folder / "venv"])
        (source := folder / "src").mkdir()
        variables = os.environ | {"PATH": f"{folder}/venv/bin:{os.environ['PATH']}"}
        lines = re.findall(r"^([A-Z]+) (.*)", (ROOT / dockerfile).read_text(), re.MULTILINE)
        for word, rest in lines:
            if word == "ARG":
                name, default = shlex.split(rest)[0].split("=", 1)
                variables[name] = (
                    os.environ.get("TEST_TORCH_SOURCE", "") if name == "TORCH_SOURCE" else default
                )
            elif (word, rest) == ("COPY", ". ."):
                shutil.copytree(ROOT, source, ignore=shutil.ignore_patterns(*ignored), dirs_exist_ok=True)
            elif word == "COPY":
                file, target = rest.split()
                (source / target).mkdir(exist_ok=True)
                shutil.copy(ROOT / file, source / target)
            elif word == "RUN" and rest.startswith("pip "):
                output(rest, shell=True, cwd=source, env=variables)
        shutil.rmtree(source)
        assert dict(lines)["USER"] not in ("0", "root")
        built[dockerfile] = folder / "venv/bin", json.loads(dict(lines)["ENTRYPOINT"])
    return built


class Compose:
    """Runs a service of docker-compose.yml on a host, with its volumes as folders."""

    def __init__(self, hosts, images, folder, **variables):
        self.hosts, self.images, self.folder, self.variables = hosts, images, folder, variables
        self.out = folder / "runs/run"

    def up(self, host, service):
        definition = COMPOSE[service]
        programs, entry = self.images[definition["build"]["dockerfile"]]
        if host not in self.hosts.addresses:
            self.hosts.add(host)
        environment = {name: self.expand(value) for name, value in definition.get("environment", {}).items()}
        options = {
            "env": {"PATH": f"{programs}:{os.defpath}:/usr/sbin:/sbin", **environment},
            "cwd": self.folder,
        }
        process = self.hosts.start(host, [*entry, *map(self.expand, definition["command"])], **options)
        if "healthcheck" in definition:
            check = self.hosts.command(host, definition["healthcheck"]["test"][1:])
            runs.wait_for(
                lambda: not subprocess.run(check, capture_output=True, **options).returncode,
                f"{host}'s health",
                every=0.3,
            )
        return process

    def expand(self, text):
        return re.sub(r"^/(keys|runs)/", rf"{self.folder}/\1/", interpolate(text, **self.variables))

    def up_all(self):
        names = ["learner", "env-server1", "env-server2", "env-server3", "inference", "evaluator"]
        return {host: self.up(host, host.rstrip("123")) for host in names}

    def assert_same_as_local(self):
        runs.train(self.folder / "local", "--config", self.out / "config.toml")
        assert runs.outcome(self.out) == runs.outcome(self.folder / "local")
        assert read_json(self.out / "summary.json")["exact"]


def test_compose_trains_to_the_weights_of_a_local_run(hosts, images, tmp_path):
    compose = Compose(hosts, images, tmp_path)
    assert [process.wait(300) for process in compose.up_all().values()] == [0] * 6
    assert len(read_json(compose.out / "status.json")["env_servers"]) == 3
    assert (tmp_path / "keys/run.key").exists() and len(runs.rows(compose.out / "eval.csv")) == 2
    compose.assert_same_as_local()
    programs, _ = images[COMPOSE["env-server"]["build"]["dockerfile"]]
    assert "torch" not in output([programs / "pip", "list"])


def test_a_partition_and_a_learner_at_a_new_address_change_nothing(hosts, images, tmp_path):
    compose = Compose(
        hosts,
        images,
        tmp_path,
        STEPS="120k",
        SETTINGS="env.count=24 env.group_size=4 checkpoint.every_seconds=1",
    )
    processes = compose.up_all()
    runs.wait_for(lambda: runs.updates(compose.out) >= 5, "some updates")
    hosts.connect("env-server1", False)
    cut, before = time.monotonic(), runs.updates(compose.out)
    runs.wait_for(lambda: runs.updates(compose.out) >= before + 3, "progress without that host")
    assert "an env server was lost" in hosts.log("learner").read_text()
    processes["learner"].kill()
    processes["learner"].wait()
    time.sleep(max(0, cut + 20 - time.monotonic()))  # the length of the partition is the test's input
    hosts.connect("env-server1", True)
    hosts.readdress("learner")
    processes["learner"] = compose.up("learner", "learner")
    assert [process.wait(400) for process in processes.values()] == [0] * 6
    compose.assert_same_as_local()


def test_compose_accepts_the_files():
    files = ["-f", "docker-compose.yml", "-f", "deploy/compose.gpu.yml", "--profile", "monitoring"]
    services = yaml.safe_load(output(tool("docker-compose", *files, "config")))["services"]
    assert services.keys() == COMPOSE.keys()
    assert services["inference"]["environment"]["ROLLCAST_DEVICE"] == "cuda"
    assert all(
        Path(v["source"]).exists() for s in services.values() for v in s["volumes"] if v["type"] == "bind"
    )


def test_kustomize_builds_a_whole_deployment():
    objects = list(yaml.safe_load_all(output(tool("kubectl", "kustomize", "deploy/kubernetes"))))
    names = {item["metadata"]["name"] for item in objects}
    pods = [item["spec"]["template"]["spec"] for item in objects if item["kind"] in ("Job", "Deployment")]
    assert len(pods) == 3 and read_settings(ROOT / "deploy/kubernetes/run.toml")["env"]["id"]
    for pod in pods:
        service = pod["containers"][0]
        assert {"livenessProbe", "readinessProbe", "resources"} <= service.keys()
        assert service["envFrom"][0]["configMapRef"]["name"] in names
        assert pod["securityContext"]["runAsNonRoot"] and any("secret" in volume for volume in pod["volumes"])


def test_promtool_accepts_the_config():
    assert "SUCCESS" in output(tool("promtool", "check", "config", MONITORING / "prometheus.yml"))


def test_every_dashboard_query_returns_data(cluster, tmp_path):
    """Compose's DNS is not here, so each job's targets come from services.json."""
    address, config = cluster.port(), yaml.safe_load((MONITORING / "prometheus.yml").read_text())
    flags = [
        f"--config.file={tmp_path}/p.yml",
        f"--web.listen-address={address}",
        f"--storage.tsdb.path={tmp_path}/db",
    ]
    command = tool("prometheus", *flags)
    cluster.train("CartPole-v1", "--steps", "1e9", "--env-servers", 2)
    cluster.wait_for_updates(1)
    for job in config["scrape_configs"]:
        [service] = job.pop("dns_sd_configs")[0]["names"]
        assert service in COMPOSE
        job["static_configs"] = [
            {"targets": [entry["http"] for entry in runs.services(cluster.out, service)]}
        ]
    (tmp_path / "p.yml").write_text(yaml.safe_dump(config))
    prometheus = subprocess.Popen(command, stderr=subprocess.DEVNULL)
    cluster.callback(lambda: (prometheus.kill(), prometheus.wait()))

    def has_data(query):
        status, body = get(address, f"/api/v1/query?{urllib.parse.urlencode({'query': query})}")
        return status == 200 and any(
            series["value"][1] != "NaN" for series in json.loads(body)["data"]["result"]
        )

    panels = json.loads((MONITORING / "grafana/dashboards/rollcast.json").read_text())["panels"]
    queries = [target["expr"] for panel in panels for target in panel["targets"]]
    assert all(runs.wait_for(lambda query=query: has_data(query), query, every=0.5) for query in queries)
