"""docker-compose.yml with no engine: network namespaces stand in for containers, and can be cut off."""

import os
import re
import shlex
import shutil
import sys
import time

import pytest
import yaml

from benchmarks import runs
from benchmarks.hosts import why_no_hosts
from benchmarks.runs import ROOT
from rollcast_runtime.files import read_json
from tests.support.programs import attempt, output

pytestmark = [pytest.mark.deploy, pytest.mark.timeout(1200)]

COMPOSE = yaml.safe_load((ROOT / "docker-compose.yml").read_text())["services"]


def interpolate(text, **variables):
    return re.sub(r"\$\{(\w+):-([^}]*)\}", lambda match: variables.get(match[1], match[2]), str(text))


@pytest.fixture(scope="module")
def images(tmp_path_factory):
    """For each Dockerfile, a virtual environment made by its own COPY and pip lines."""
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
        built[dockerfile] = folder / "venv/bin"
    return built


class Compose:
    """Runs a service of docker-compose.yml on a host, with its volumes as folders."""

    def __init__(self, hosts, images, folder, **variables):
        self.hosts, self.images, self.folder, self.variables = hosts, images, folder, variables
        self.out = folder / "runs/run"
        for volume in ("state", "runs", "work"):
            (folder / volume).mkdir()

    def up(self, host, service):
        definition = COMPOSE[service]
        programs = self.images[definition["build"]["dockerfile"]]
        if host not in self.hosts.addresses:
            self.hosts.add(host)
        environment = {name: self.expand(value) for name, value in definition["environment"].items()}
        options = {
            "env": {"PATH": f"{programs}:{os.defpath}:/usr/sbin:/sbin", **environment},
            "cwd": self.folder / "work",
        }
        words = map(self.expand, [*definition["entrypoint"], *definition.get("command", [])])
        process = self.hosts.start(host, list(words), **options)
        if test := definition.get("healthcheck", {}).get("test"):
            check = self.hosts.command(host, test[1:])
            runs.wait_for(lambda: not attempt(check, **options).returncode, f"{host}'s health", every=0.3)
        return process

    def expand(self, text):
        text = re.sub(r"^/(state|runs)", rf"{self.folder}/\1", interpolate(text, **self.variables))
        return re.sub("^/src", str(ROOT), text)

    def up_all(self):
        assert self.up("setup", "setup").wait(120) == 0
        names = ["learner", "env-server1", "env-server2", "env-server3", "inference", "evaluator"]
        return {host: self.up(host, host.rstrip("123")) for host in names}


def test_a_partition_and_a_learner_at_a_new_address_change_nothing(hosts, images, tmp_path):
    settings = "env.count=24 env.group_size=4 checkpoint.every_seconds=1 eval.every_steps=40k"
    compose = Compose(hosts, images, tmp_path, STEPS="80k", SETTINGS=settings)
    processes = compose.up_all()
    runs.wait_for(lambda: runs.updates(compose.out) >= 5, "some updates")
    hosts.connect("env-server1", False)
    cut, before = time.monotonic(), runs.updates(compose.out)
    runs.wait_for(lambda: runs.updates(compose.out) >= before + 3, "progress without that host")
    assert "an env server was lost" in hosts.log("learner").read_text()
    hosts.power_off("learner")
    processes["learner"].wait()
    time.sleep(max(0, cut + 20 - time.monotonic()))  # the length of the partition is the test's input
    hosts.connect("env-server1", True)
    hosts.readdress("learner")
    processes["learner"] = compose.up("learner", "learner")
    assert [process.wait(400) for process in processes.values()] == [0] * 6
    assert len(runs.rows(compose.out / "eval.csv")) == 2
    runs.train(tmp_path / "local", "--config", compose.out / "config.toml")
    assert runs.outcome(compose.out) == runs.outcome(tmp_path / "local")
    assert read_json(compose.out / "summary.json")["exact"]


def test_the_env_servers_image_has_no_torch(images):
    assert "torch" not in output([images[COMPOSE["env-server"]["build"]["dockerfile"]] / "pip", "list"])
