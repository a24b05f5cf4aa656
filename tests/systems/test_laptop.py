"""What a user does on one machine, on any system. `make test-windows` runs it under Wine."""

import json
import os
import shutil
import signal
import subprocess
import sys
import threading

import psutil
import pytest
import torch

import rollcast
from benchmarks import runs
from rollcast_policy.devices import choose_device
from rollcast_runtime.files import read_json
from tests.support.cluster import alive
from tests.support.cluster import rollcast as command
from tests.support.inprocess import LocalRun
from tests.support.tasks import SMALL, TASKS, arguments

pytestmark = pytest.mark.long

WINDOWS = sys.platform == "win32"
OWN_CONSOLE = {"creationflags": subprocess.CREATE_NO_WINDOW} if WINDOWS else {"start_new_session": True}
NO_UTF8 = (
    {"LC_ALL": "C", "PYTHONCOERCECLOCALE": "0", "PYTHONUTF8": "0"}
    if WINDOWS
    else {"PYTHONIOENCODING": "ascii"}
)

ENV = """
import faulthandler, subprocess, sys, time
from pathlib import Path
import gymnasium

class Env(gymnasium.Wrapper):
    def __init__(self, helper=False, mishap=None):
        super().__init__(gymnasium.make("CartPole-v1"))
        print("größe → 世界")
        self.mishap = mishap
        if helper and not hasattr(sys, "helper"):
            sys.helper = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)  # helper"])

    def step(self, action):
        if self.mishap and (order := Path(__file__).with_name("now")).exists():
            order.unlink()
            time.sleep(600) if self.mishap == "hang" else faulthandler._sigsegv()
        observation, reward, terminated, truncated, _ = self.env.step(action)
        return observation, reward, terminated, truncated, {"état": "déjà 世界"}
"""


@pytest.fixture
def env(tmp_path):
    """By its whole path, which on Windows has a drive's letter."""
    (file := tmp_path / "mes envs é" / "env.py").parent.mkdir()
    file.write_text(ENV, encoding="utf-8")
    return f"{file}:Env"


def succeed(*line, **options):
    done = command(*line, **options)
    assert done.returncode == 0, done.stderr
    return done


def undisturbed(local, *settings):
    run = local(*settings)
    run.finish()
    return runs.outcome(run.out)


def press_ctrl_c(process):
    """As a terminal does it, to all that listen there."""
    if not WINDOWS:
        return os.killpg(process.pid, signal.SIGINT)
    calls = (
        "FreeConsole()",
        f"AttachConsole({process.pid})",
        "SetConsoleCtrlHandler(None, 1)",
        "GenerateConsoleCtrlEvent(0, 0)",
    )
    script = "import ctypes; k = ctypes.windll.kernel32" + "".join(f"; k.{call}" for call in calls)
    subprocess.run([sys.executable, "-c", script], check=True, capture_output=True)


def descendants(process):
    return psutil.Process(process.pid).children(recursive=True)


def wait_until_gone(processes):
    runs.wait_for(lambda: not any(p.is_running() and alive(p.pid) for p in processes), "all to end", 30)


def kill(cluster, role):
    pid = runs.services(cluster.out, role)[0]["pid"]
    psutil.Process(pid).kill()
    runs.wait_for(lambda: pid not in [s["pid"] for s in runs.services(cluster.out)], f"a new {role}")


@pytest.mark.exact
def test_a_run_ends_in_the_same_weights_through_kills_and_ctrl_c_and_leaves_nothing(cluster, local, env):
    settings = (*SMALL, "steps=15360", "checkpoint.every_seconds=0.2")
    line = (env, *runs.sets(*settings, "env.kwargs.helper=true"))
    first = cluster.train(*line, "--env-servers", 2, **OWN_CONSOLE)
    started = []
    for role in ("env-server", "learner"):
        cluster.wait_for_updates(runs.updates(cluster.out) + 3)
        started += descendants(first)
        kill(cluster, role)
    learner = runs.services(cluster.out, "learner")[0]["pid"]
    runs.wait_for(lambda: (read_json(cluster.out / "status.json") or {}).get("pid") == learner, "the learner")
    cluster.wait_for_updates(runs.updates(cluster.out) + 3)
    started += descendants(first)
    press_ctrl_c(first)
    assert first.wait(100) == 130 and "Traceback" not in first.log()
    assert cluster.summary["status"] == "interrupted"
    assert cluster.summary["updates"] == runs.updates(cluster.out)
    wait_until_gone(started)

    assert cluster.train(*line, "--env-servers", 1).wait(200) == 0
    assert cluster.summary["exact"]
    assert runs.outcome(cluster.out) == undisturbed(local, env, *settings)


@pytest.mark.exact
def test_nothing_outlives_a_killed_launcher(cluster, env):
    launcher = cluster.train(
        env, *runs.sets(*SMALL, "steps=1e9", "env.kwargs.helper=true"), "--env-servers", 1
    )
    cluster.wait_for_updates(1)
    assert "in use by another launcher" in command("train", env, "--out", cluster.out).stderr
    started = descendants(launcher)
    assert any("# helper" in " ".join(process.cmdline()) for process in started)
    launcher.kill()
    wait_until_gone(started)


@pytest.mark.parametrize("mishap", ["hang", "crash"])
def test_an_env_that_hangs_or_crashes_is_named_and_the_run_goes_on(cluster, env, mishap):
    in_the_server = "env.concurrency=1"  # under Wine, looking for the order is a wait
    more = ("steps=1e9", "env.step_timeout=1", in_the_server, f"env.kwargs.mishap={mishap}")
    launcher = cluster.train(env, *runs.sets(*SMALL, *more), "--env-servers", 1)
    cluster.wait_for_updates(2)
    (cluster.folder / "mes envs é" / "now").touch()
    runs.wait_for(lambda: "restarting the env-server" in launcher.log(), "the server's end")
    cluster.wait_for_updates(runs.updates(cluster.out) + 5)
    assert "An env hung or crashed its server" in launcher.log() and "in step" in launcher.log()


def test_the_commands_take_any_path_and_write_utf8_whatever_the_locale(tmp_path, env):
    out, variables = tmp_path / "mes runs" / "été 1", os.environ | NO_UTF8
    more = (
        "steps=512",
        "env.info_keys=['état']",
        "eval.every_steps=256",
        "eval.episodes=1",
        "checkpoint.every_seconds=0",
    )
    trained = succeed(
        "train", env, *runs.sets(*SMALL, *more), "--env-servers", 1, "--out", out, env=variables
    )
    assert "größe → 世界" in trained.stderr and json.loads(trained.stdout)["out"] == str(out)
    assert {row["état"] for row in runs.rows(out / "monitor.csv")} == {"déjà 世界"}
    assert len(runs.rows(out / "eval.csv")) == 2
    assert (
        json.loads(succeed("eval", out, "--episodes", 2, "--json", env=variables).stdout)["mean_return"] > 5
    )
    succeed("export", out, "--onnx", out / "politique é.onnx", env=variables)
    played = subprocess.run(
        [
            sys.executable,
            "-c",
            "import sys, onnxruntime as o; o.InferenceSession(sys.argv[1])",
            out / "politique é.onnx",
        ]
    )
    assert played.returncode == 0
    succeed("verify", out, env=variables)
    succeed(
        "fork",
        out,
        "--out",
        out.with_name("été 2"),
        "--change",
        "ppo.lr=1e-4",
        "--steps",
        768,
        "--env-servers",
        1,
    )
    assert runs.updates(out.with_name("été 2")) == 6
    assert "path/to/file.py:name" in command("check", env.removesuffix(":Env")).stderr


def test_a_sweep_searches(tmp_path):
    line = (
        *arguments("discrete", "steps=256"),
        "--vary",
        "ppo.lr=[1e-4,1e-3]",
        "--trials",
        2,
        "--env-servers",
        1,
    )
    succeed("sweep", *line, "--out", tmp_path)
    assert [read_json(path)["status"] for path in tmp_path.glob("trial-*/summary.json")] == ["finished"] * 2


SCRIPT = """
import gymnasium, rollcast

class Own(gymnasium.Wrapper):
    def __init__(self):
        super().__init__(gymnasium.make("CartPole-v1"))

seen = []
note = lambda update: seen.append(update.number)
run = rollcast.train(Own, steps=1024, out="run", env_servers=1, callbacks=note)
assert seen and len(rollcast.evaluate(run, episodes=2).returns) == 2

here = gymnasium.vector.SyncVectorEnv([Own] * 4)
with rollcast.VectorEnv(Own, num_envs=4, servers=2) as there:
    assert (there.reset(seed=1)[0] == here.reset(seed=1)[0]).all()
    for _ in range(30):
        actions = here.action_space.sample()
        assert (there.step(actions)[0] == here.step(actions)[0]).all()
"""


def test_a_script_trains_and_steps_an_env_of_its_own(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    done = subprocess.run([sys.executable, "script.py"], cwd=tmp_path, capture_output=True, errors="replace")
    assert done.returncode == 0, done.stderr


def test_a_replica_serves_behind_a_key_and_so_does_a_second_learner_except_on_windows(tmp_path, local):
    more = ("steps=512", "learner.shards=2")
    succeed("keygen", key := tmp_path / "run.key")
    layout = ("--inference-servers", 1, "--env-servers", 1, "--key", key, "--out", tmp_path / "run")
    line = ("train", *arguments("discrete", *more), *layout)
    if WINDOWS:
        assert "several learners need Linux" in command(*line, "--learners", 2).stderr
    succeed(*line, "--learners", 1 if WINDOWS else 2)
    assert runs.outcome(tmp_path / "run") == undisturbed(local, *TASKS["discrete"], *more)


def test_checkpoints_are_safe_while_their_files_are_open_elsewhere(tmp_path, local):
    settings = (*TASKS["sac"], "steps=2560", "checkpoint.every_seconds=0", "checkpoint.keep=1")
    run = LocalRun(tmp_path, *settings)
    for _ in range(3):
        run.update()
    held = {path: path.open("rb") for path in tmp_path.rglob("*") if path.is_file()}
    before = {path: path.read_bytes() for path in held if "checkpoints" in path.parts}
    for _ in range(13):
        run.update()
    assert all(held[path].read() == content for path, content in before.items())
    crashed = shutil.copytree(tmp_path, f"{tmp_path}-crashed")

    threading.Timer(1.0, lambda: [file.close() for file in held.values()]).start()
    run.finish()
    (resumed := LocalRun(crashed, *settings)).finish()
    assert runs.outcome(tmp_path) == runs.outcome(resumed.out) == undisturbed(local, *settings)
    assert rollcast.load(tmp_path).steps == 2560


def test_a_mac_trains_on_its_cpu(monkeypatch):
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    monkeypatch.setattr(torch.accelerator, "is_available", lambda: True)
    assert choose_device("auto").type == "cpu"
