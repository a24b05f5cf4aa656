"""No secret leaves a run, whichever way text goes out. Every secret here is made up."""

import json
import os
import shutil

import gymnasium as gym
import numpy as np
import pytest
import structlog

import rollcast
from benchmarks import runs
from rollcast.run_settings import gather_settings
from rollcast.steering import tracking
from rollcast_proto import secrets
from rollcast_runtime.runfolder import RunFolder
from tests.support.cluster import get
from tests.support.cluster import rollcast as command
from tests.support.tasks import SMALL

MARK = "madeUp"
KWARGS = {"openai_key": f"{MARK}-1", "pwd": f"{MARK}-2", "db_url": f"postgres://me:{MARK}-3@host/db"}
HARMLESS = {"sort_key": "name", "pad_token": "<pad>"}
NAME = f"{__name__}:Client"


class Client(gym.Env):
    """It tells its secrets wherever it can, and one of them comes from a variable."""

    observation_space = gym.spaces.Box(-1, 1, (2,))
    action_space = gym.spaces.Discrete(2)
    left = 14  # steps until it fails

    def __init__(self, openai_key, pwd, db_url, sort_key, pad_token):
        assert MARK in db_url and (sort_key, pad_token) == ("name", "<pad>")
        self.text = f"used {openai_key}, {pwd}, {db_url} and {os.environ.get('WEATHER_TOKEN')}"

    def reset(self, *, seed=None, options=None):
        self.steps = 0
        return np.zeros(2, np.float32), {}

    def step(self, action):
        self.steps, self.left = self.steps + 1, self.left - 1
        if not self.left:
            print(self.text)
            raise ConnectionError(f"{self.text} for /step?access_token={MARK}-5")
        info = {"note": self.text, "session_token": f"{MARK}-6"}
        return np.zeros(2, np.float32), float(action), self.steps == 3, False, info


@pytest.fixture(autouse=True)
def variable(monkeypatch):
    monkeypatch.setattr(secrets, "_known", frozenset())
    monkeypatch.setattr(secrets, "_variables_seen", 0)
    monkeypatch.setenv("WEATHER_TOKEN", f"{MARK}-4")


def assignments(*more):
    info_keys = 'env.info_keys=["note","note:trace","session_token"]'
    return (*SMALL, f"env.kwargs={json.dumps(KWARGS | HARMLESS)}", info_keys, *more)


def test_a_live_run_shows_no_secret_and_lets_no_stranger_join(cluster):
    launcher = cluster.train(NAME, *runs.sets(*assignments("steps=1M")), "--env-servers", 1)
    cluster.wait_for_updates(2)
    [learner] = runs.wait_for(lambda: runs.services(cluster.out, "learner"), "the learner")
    pages = [get(learner["http"], path)[1] for path in ("/status", "/readyz", "/metrics")]
    address = launcher.log().partition("listening  address=")[2].split()[0]
    stranger = command("env-server", "--learner", address, "--patience", "0s")
    assert "handshake failed" in stranger.stderr
    launcher.terminate()
    assert launcher.wait(60) == 143 and "used <secret>, <secret>, postgres://me:<secret>@" in launcher.log()
    assert MARK not in launcher.log() + "".join(pages)
    files = [path for path in cluster.out.rglob("*") if path.is_file()]
    assert {"traces.jsonl", "1.json", "last.safetensors"} <= {path.name for path in files}
    holders = [path for path in files if MARK.encode() in path.read_bytes()]
    assert {path.name for path in holders} == {"config.toml", "state.json"}
    assert not any(path.stat().st_mode & 0o077 for path in holders)


def test_results_show_no_secret_and_a_policy_file_keeps_its_harmless_settings(
    local, tmp_path, capfd, monkeypatch
):
    (run := local(NAME, *assignments("steps=128"))).finish()
    capfd.readouterr()  # that run's env printed in this process, which is not Rollcast's
    with structlog.testing.capture_logs() as logged:  # as an application's own logging would get them
        scores = rollcast.evaluate(run.out, episodes=6)
    monkeypatch.setattr(Client, "left", 100)
    diagnosis = rollcast.diagnose(run.out / "policies/last.safetensors")
    assert scores.faults and logged and "<secret>" in diagnosis.findings["env_fails"]
    tracked = tracking._saved_settings(RunFolder(run.out))
    assert MARK not in repr(
        [scores, logged, diagnosis, tracked, rollcast.load(run.out).config, capfd.readouterr()]
    )

    alone = shutil.copy(run.out / "policies/last.safetensors", tmp_path)
    with pytest.raises(rollcast.UsageError, match=r"--set env\.kwargs\.db_url=VALUE"):
        rollcast.make_env(alone, openai_key="new", pwd="new")
    rollcast.make_env(alone, **KWARGS).close()


def test_a_printed_config_has_no_secret_and_is_refused_until_it_gets_them(tmp_path):
    done = command("config", NAME, *runs.sets(*assignments()))
    assert done.returncode == 0 and MARK not in done.stdout
    (file := tmp_path / "run.toml").write_text(done.stdout)
    with pytest.raises(rollcast.UsageError, match=r"--set env\.kwargs\.openai_key=VALUE"):
        gather_settings(None, file)
    assert gather_settings(None, file, assignments())["env"]["kwargs"] == KWARGS | HARMLESS


@pytest.mark.long
def test_a_vector_envs_errors_show_no_secret():
    with rollcast.VectorEnv(NAME, 1, servers=1, **KWARGS, **HARMLESS) as envs:
        envs.reset(seed=0)
        with pytest.raises(rollcast.RollcastError, match="used <secret>") as raised:
            for _ in range(20):
                envs.step(np.zeros(1, int))
    assert MARK not in repr(raised.value.args)


@pytest.mark.long
def test_a_data_set_keeps_no_secret_of_the_envs_registration(local, tmp_path, monkeypatch):
    pytest.importorskip("minari")
    spec = gym.envs.registration.EnvSpec("Client-v0", NAME, kwargs=KWARGS | HARMLESS)
    monkeypatch.setitem(gym.registry, spec.id, spec)
    (run := local(spec.id, *SMALL, "steps=128")).finish()
    files = rollcast.record(run.out, tmp_path / "set", episodes=2).path.rglob("*.*")
    assert not any(MARK.encode() in path.read_bytes() for path in files)
