"""docker-compose.yml, on whatever Docker engine answers. Its images are kept, for their cache."""

import json
import os
import shutil
from pathlib import Path

import pytest
import yaml

from benchmarks import runs
from benchmarks.runs import ROOT
from rollcast_runtime.files import read_json
from tests.support.programs import attempt, docker, output, require_engine, tool
from tests.support.serving import Client

pytestmark = pytest.mark.timeout(3600)

PROJECT = "rollcast-test"
VARIABLES = {"ENV_ID", "STEPS", "SETTINGS", "RUN", "CODE", "SIMULATORS", "LOG_FORMAT"}
SERVICES = {"setup", "learner", "inference", "env-server", "evaluator"}


class Compose:
    def __call__(self, *arguments, seconds=600, **variables):
        others = {name: value for name, value in os.environ.items() if name not in VARIABLES}
        command = tool("docker", "compose", "--project-name", PROJECT, *arguments)
        return attempt(command, env=others | variables, timeout=seconds)

    def check(self, *arguments, **options):
        done = self(*arguments, **options)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    def containers(self, *services):
        return json.loads(docker("inspect", *self.check("ps", "--all", "--quiet", *services).split()))

    def ends(self):
        """Each service's exit status, or None while it runs."""
        states = {c["Name"].removeprefix(f"/{PROJECT}-"): c["State"] for c in self.containers()}
        return {name: None if state["Running"] else state["ExitCode"] for name, state in states.items()}

    def wait_for_status(self, condition, what):
        def holds():
            done = self("exec", "learner", "rollcast", "status", "http://localhost:8080", "--json")
            return done.returncode == 0 and condition(status := json.loads(done.stdout)) and status

        return runs.wait_for(holds, what, seconds=300, every=1)


@pytest.fixture(scope="module")
def built():
    require_engine()
    Compose().check("build", seconds=3000)


@pytest.fixture
def compose(built):
    compose = Compose()
    compose.check("down", "--volumes")
    yield compose
    print(compose("logs", "--tail", 40).stdout)
    compose.check("--profile", "serving", "down", "--volumes", "--timeout", 1)


@pytest.mark.deploy
def test_compose_accepts_the_files():
    files = ["-f", "docker-compose.yml", "-f", "deploy/compose.gpu.yml", "--profile", "*"]
    services = yaml.safe_load(output(tool("docker-compose", *files, "config")))["services"]
    assert services.keys() == SERVICES | {"prometheus", "grafana", "serve"}
    assert services["inference"]["environment"]["ROLLCAST_DEVICE"] == "cuda"
    assert all(
        Path(v["source"]).exists() for s in services.values() for v in s["volumes"] if v["type"] == "bind"
    )


@pytest.mark.containers
def test_your_own_env_is_scaled_killed_resumed_and_repeated(compose, tmp_path):
    code = shutil.copytree(ROOT / "examples/custom", tmp_path / "code")
    variables = {"CODE": str(code), "STEPS": "150k", "RUN": "mine", "LOG_FORMAT": "json"}
    variables["SETTINGS"] = "checkpoint.every_seconds=1 eval.every_steps=50k"
    compose.check("up", "--detach", **variables)
    compose.wait_for_status(lambda status: status["updates"] >= 1, "an update")
    [learner] = compose.containers("learner")

    compose.check("up", "--detach", "--scale", "env-server=3")  # with none of the variables
    status = compose.wait_for_status(lambda status: len(status["env_servers"]) == 3, "three servers")
    [after] = compose.containers("learner")
    assert (after["Id"], after["State"]["StartedAt"]) == (learner["Id"], learner["State"]["StartedAt"])
    assert status["status"] == "running" and status["recoveries"] == 0

    compose.check("kill")
    compose.check("up", "--scale", "env-server=2", **variables)
    assert set(compose.ends().values()) == {0}
    assert "resum" in compose.check("logs", "learner")
    for service in ("learner", "inference", "env-server", "evaluator"):
        lines = compose.check("logs", "--no-log-prefix", service).splitlines()
        assert lines and all(json.loads(line)["event"] for line in lines)

    compose.check("up", "--scale", "env-server=4", seconds=180, **variables)  # it has finished already
    assert set(compose.ends().values()) == {0}

    compose.check("cp", "learner:/runs/mine", out := tmp_path / "mine")
    output(runs.command("train", "--config", out / "config.toml", "--out", tmp_path / "local"), cwd=code)
    assert runs.outcome(out) == runs.outcome(tmp_path / "local")
    assert read_json(out / "summary.json")["exact"] and len(runs.rows(out / "eval.csv")) == 3


@pytest.mark.containers
@pytest.mark.parametrize(
    ("variables", "advice"),
    [({"SETTINGS": "ppo.lrr=0.1"}, "ppo.lr"), ({"ENV_ID": "Hopper-v5"}, "gymnasium[mujoco] in SIMULATORS")],
)
def test_a_bad_config_ends_promptly_with_one_error(compose, variables, advice):
    done = compose("up", "--scale", "env-server=2", seconds=90, **variables)
    assert done.returncode != 0 and done.stderr.count("| error:") == 1 and advice in done.stderr
    assert None not in compose.ends().values()


@pytest.mark.containers
def test_a_run_that_fails_later_ends_every_service(compose, tmp_path):
    code = tmp_path / "code"
    code.mkdir()
    (code / "mine.py").write_text("def fail(run):\n    raise ZeroDivisionError('the callback gave up')\n")
    (code / "run.toml").write_text('callbacks = ["mine.py:fail"]\n[env]\nid = "CartPole-v1"\n')
    done = compose("up", seconds=180, CODE=str(code))
    assert done.stderr.count("ZeroDivisionError: the callback gave up") == 1
    assert compose.ends() == {f"{service}-1": int(service == "learner") for service in SERVICES}


@pytest.mark.containers
def test_the_server_follows_the_run_and_outlives_it(compose):
    with runs.reserved_port() as address:
        variables = {"STEPS": "20k", "SERVE_PORT": str(address.port)}
    compose.check("--profile", "serving", "up", "--build", "--detach", seconds=3000, **variables)
    runs.wait_for(
        lambda: compose.containers("serve")[0]["State"]["Health"]["Status"] == "healthy", "the probe", 300, 1
    )
    token = compose.check("exec", "serve", "cat", "/state/serve.token").strip()
    assert Client(address).post("/act", observation=[0] * 4)[0] == 401
    client = Client(address, Authorization=f"Bearer {token}")
    runs.wait_for(
        lambda: client.ok("/act", observation=[0] * 4)["version"] >= 20_000, "the last policy", 300, 1
    )
    runs.wait_for(lambda: compose.ends()["learner-1"] == 0, "the run's end", every=1)
    compose.check("--profile", "serving", "stop", "serve")
    assert compose.containers("serve")[0]["State"]["ExitCode"] == 143


@pytest.mark.containers
def test_other_simulators_leave_torch_alone(built):
    layers = []
    for simulators in ("", "tomli-w"):
        arguments = ["--build-arg", f"SIMULATORS={simulators}", "--file", "deploy/torch.Dockerfile", "."]
        [image] = json.loads(docker("inspect", docker("build", "--quiet", *arguments)))
        layers.append(image["RootFS"]["Layers"])
    assert layers[0][:-1] == layers[1][: len(layers[0]) - 1]
