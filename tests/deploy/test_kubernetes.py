"""deploy/kubernetes against a real API server, in namespaces that enforce Pod Security's `restricted`."""

import json
import shutil
import subprocess
import tarfile

import pytest
import tomli_w
import yaml

from benchmarks import runs
from benchmarks.runs import ROOT
from rollcast_runtime.files import read_json
from rollcast_runtime.keys import generate_key
from tests.support.cluster import get
from tests.support.control_plane import ControlPlane
from tests.support.kubelet import Node
from tests.support.programs import docker, output, require_engine

pytestmark = pytest.mark.timeout(3600)

APPS = ("rollcast-learner", "rollcast-inference", "rollcast-env-server")


class Run:
    """A user's copy of the folder, and the namespace that they apply it to."""

    def __init__(self, api, name, *components):
        self.api, self.name = api, name
        self.folder = shutil.copytree(ROOT / "deploy", api.folder / name) / "kubernetes"
        self.edit(components=[f"components/{component}" for component in components])
        api.kubectl("create", "namespace", name)
        labels = [f"pod-security.kubernetes.io/{mode}=restricted" for mode in ("enforce", "warn")]
        api.kubectl("label", "namespace", name, *labels)
        generate_key(self.folder / "run.key")
        self.kubectl("create", "secret", "generic", "rollcast-key", f"--from-file={self.folder}/run.key")

    def kubectl(self, *arguments):
        return self.api.kubectl("--namespace", self.name, *arguments)

    def edit(self, **fields):
        path = self.folder / "kustomization.yaml"
        path.write_text(yaml.safe_dump(yaml.safe_load(path.read_text()) | fields))

    def tag(self, tag):
        images = yaml.safe_load((self.folder / "kustomization.yaml").read_text())["images"]
        self.edit(images=[image | {"newTag": tag} for image in images])

    def apply(self, **settings):
        if settings:
            (self.folder / "run.toml").write_text(tomli_w.dumps(settings))
        self.kubectl("apply", "-k", self.folder)

    def pods(self, app=None):
        pods = self.api.items(f"namespaces/{self.name}/pods")
        return [pod for pod in pods if app in (None, pod["metadata"].get("labels", {}).get("app"))]

    def claims(self):
        claims = self.api.items(f"namespaces/{self.name}/persistentvolumeclaims")
        return [claim["metadata"]["name"] for claim in claims if "deletionTimestamp" not in claim["metadata"]]

    def tear_down(self):
        self.kubectl("delete", "-k", self.folder)
        wait_for(lambda: not self.pods(), "the pods to go")


def wait_for(condition, what):
    return runs.wait_for(condition, what, seconds=600, every=0.3)


@pytest.fixture
def api(tmp_path):
    with ControlPlane(tmp_path) as api:
        api.start()
        yield api


@pytest.mark.deploy
def test_every_component_is_admitted_and_a_run_can_be_edited(api):
    run = Run(api, "all", "learner-gpus", "serving", "own-env", "monitoring", "network-policy")
    run.apply()
    wait_for(lambda: len(run.pods()) == 5, "the pods")
    [server] = run.pods("rollcast-serve")[0]["spec"]["containers"]
    assert (
        server["image"] == "rollcast-own-env:0.1.0"
        and server["envFrom"][0]["configMapRef"]["name"] != "rollcast-flags"
    )
    [learner] = run.pods("rollcast-learner")
    first, evaluator = learner["spec"]["containers"]
    assert first["command"][0] == "torchrun" and first["resources"]["limits"]["nvidia.com/gpu"] == "2"
    assert first["image"] == evaluator["image"] == "rollcast-own-env:0.1.0"
    account = "system:serviceaccount:all:rollcast-prometheus"
    assert run.kubectl("auth", "can-i", "watch", "pods", "--as", account).strip() == "yes"

    run.kubectl("scale", "deployment", "rollcast-env-server", "--replicas", 3)
    run.tag("0.2.0")
    run.apply(steps=2_000_000, env={"id": "CartPole-v1"})

    def upgraded():
        images = [pod["spec"]["containers"][0]["image"] for app in APPS for pod in run.pods(app)]
        return images == ["rollcast-own-env:0.2.0"] * 5

    wait_for(upgraded, "three servers, a replica and a learner of the new image")
    run.tear_down()
    assert run.claims() == ["runs-rollcast-learner-0"]
    run.kubectl("apply", "-f", run.folder / "results.yaml")


@pytest.fixture(scope="module")
def images(tmp_path_factory):
    """Each has two tags, as if before and after an upgrade. They are kept, for their cache."""
    require_engine()
    code = tmp_path_factory.mktemp("code")
    shutil.copy(ROOT / "tests/support/envs.py", code)
    contexts = {"torch": ".", "env-server": ".", "own-env": code}
    for name, context in contexts.items():
        flags = [f"--tag=rollcast-{name}:{tag}" for tag in ("test-old", "test-new")]
        flags += ["--build-arg=BASE=rollcast-torch:test-old"] * (name == "own-env")
        docker("build", *flags, f"--file=deploy/{name}.Dockerfile", context)


@pytest.fixture
def node(images, api, tmp_path):
    (tmp_path / "volumes").mkdir()
    with Node(api, tmp_path / "volumes") as node:
        yield node


def await_status(node, run, what, condition):
    def holds():
        for pod in node.running(run.name, "rollcast-learner"):
            code, body = get(f"{pod.address}:8080", "/status")
            return code == 200 and condition(status := json.loads(body)) and status

    return wait_for(holds, what)


def has_finished(status):
    assert status["status"] != "failed"
    return status["status"] == "finished"


def fetch(node, run, into):
    """`kubectl cp` is this tar, through the kubelet."""
    run.kubectl("apply", "-f", run.folder / "results.yaml")
    [pod] = wait_for(lambda: node.running(run.name, None), "the results' pod")
    command = ["docker", "exec", pod.container("results"), "tar", "--create", "--directory=/runs", "run"]
    with (
        subprocess.Popen(command, stdout=subprocess.PIPE) as tar,
        tarfile.open(None, "r|", tar.stdout) as files,
    ):
        files.extractall(into, filter="data")
    assert tar.returncode == 0
    return into / "run"


@pytest.mark.containers
def test_a_runs_whole_life(api, node, tmp_path):
    run = Run(api, "cartpole", "network-policy")
    run.tag("test-old")
    settings = {"env": {"id": "CartPole-v1", "count": 32, "group_size": 8}, "eval": {"every_steps": 100_000}}
    settings["ppo"] = {"epochs": 1}
    run.apply(steps=300_000, **settings)
    run.kubectl("scale", "deployment", "rollcast-env-server", "--replicas", 2)
    await_status(node, run, "two servers", lambda s: len(s["env_servers"]) == 2 and s["updates"])

    [old] = node.running(run.name, "rollcast-learner")
    run.tag("test-new")
    run.apply()
    status = await_status(node, run, "the end", has_finished)
    pods = {app: node.running(run.name, app) for app in APPS}
    assert [pod.spec["containers"][0]["image"][-8:] for app in APPS for pod in pods[app]] == ["test-new"] * 4
    assert "the run is interrupted" in old.log("learner")
    assert "resuming from a checkpoint" in pods["rollcast-learner"][0].log("learner") and status["exact"]

    run.apply(steps=400_000, **settings)
    await_status(node, run, "the extension", lambda s: s["steps"] >= 400_000 and has_finished(s))
    for app in APPS[1:]:  # the same workers served both runs, and wait for a third
        assert node.running(run.name, app) == pods[app]
        assert all(pod.restarts(app.removeprefix("rollcast-")) == 0 for pod in pods[app])
    [learner] = node.running(run.name, "rollcast-learner")
    rows = ["exec", learner.container("learner"), "grep", "--count", "^[0-9]", "/runs/run/eval.csv"]
    wait_for(lambda: docker(*rows) == "4", "the extension's evaluation")
    assert learner.restarts("learner") == learner.restarts("evaluator") == 0

    run.tear_down()
    out = fetch(node, run, tmp_path / "fetched")
    runs.train(tmp_path / "local", "--config", out / "config.toml")
    assert runs.outcome(out) == runs.outcome(tmp_path / "local")


@pytest.mark.containers
def test_a_hung_env_and_a_crashing_one_side_by_side(api, node, tmp_path):
    small = {"steps": 1024, "rollout": {"horizon": 32}, "ppo": {"epochs": 1, "minibatch": 64}}
    env = {"id": "envs.py:Faulty", "count": 4, "group_size": 2, "step_timeout": 3}
    hung, crashing = Run(api, "hung", "own-env", "learners"), Run(api, "crashing", "own-env")
    for run, kwargs in ((hung, {"fault": "hang", "marker": "/tmp/once"}), (crashing, {"fault": "crash"})):
        run.tag("test-old")
        run.apply(env=env | {"kwargs": kwargs | {"at": 70 if run is hung else 10}}, **small)

    status = await_status(node, hung, "the hung run's end", has_finished)
    [server] = node.running("hung", "rollcast-env-server")
    assert server.restarts("env-server") == 1 and status["learners"] == 2 and status["exact"]

    await_status(node, crashing, "the crashing run to give up", lambda s: s["status"] == "failed")
    [learner] = node.running("crashing", "rollcast-learner")
    assert "envs.py" in learner.log("learner") and learner.restarts("learner") == 0

    hung.tear_down()
    out = fetch(node, hung, tmp_path / "fetched")
    assert read_json(out / "summary.json")["recoveries"] == 1
    (tmp_path / "once").touch()  # so that here it never hangs
    arguments = ["--config", out / "config.toml", "--set", f"env.kwargs.marker={tmp_path}/once"]
    output(runs.command("train", *arguments, "--out", tmp_path / "local"), cwd=ROOT / "tests/support")
    assert runs.outcome(out) == runs.outcome(tmp_path / "local")
